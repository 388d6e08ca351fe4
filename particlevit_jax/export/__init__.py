"""A ParticleViT as an ONNX model."""
