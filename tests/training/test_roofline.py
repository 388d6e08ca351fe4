import pytest

from foretrain.io.accelerators import ACCELERATORS, accelerator_of
from foretrain.training.resources import roofline

HLO = """
%double (a: f32[1000,1000]) -> f32[1000,1000] {
  %a = f32[1000,1000]{1,0} parameter(0)
  ROOT %sum = f32[1000,1000]{1,0} add(%a, %a)
}
%step (p: (bf16[8192,4096])) -> (bf16[8192,4096]) {
  %x = bf16[8192,4096]{1,0} get-tuple-element(%p), index=0
  %w = bf16[4096,2048]{1,0} get-tuple-element(%p), index=1
  %y = f32[1000,1000]{1,0} get-tuple-element(%p), index=2
  %p = (bf16[8192,4096]{1,0}) parameter(0)
  %product = (bf16[8192,2048]{1,0}, s8[4194304]{0}) custom-call(%x, %w), custom_call_target="__cublas$gemm", backend_config={"lhs_contracting_dimensions":["1"]}
  %pass = f32[1000,1000]{1,0} fusion(%y), kind=kLoop, calls=%double
  %sent = f32[1000,1000]{1,0} all-reduce-start(%pass), to_apply=%double
  %got = f32[1000,1000]{1,0} all-reduce-done(%sent)
}
ENTRY %main (s: (bf16[8192,4096])) -> (bf16[8192,4096]) {
  %s = (bf16[8192,4096]{1,0}) parameter(0)
  ROOT %loop = (bf16[8192,4096]{1,0}) while(%s), condition=%more, body=%step
}
"""  # noqa: E501


def test_each_kernel_takes_the_longer_of_its_products_and_its_bytes():
    found = roofline.estimate(HLO, ACCELERATORS["h100"])
    assert found.flops == 2 * 8192 * 4096 * 2048
    assert found.bytes == 2 * (8192 * 4096 + 4096 * 2048 + 8192 * 2048) + 8e6
    assert found.seconds == pytest.approx(
        {roofline.PRODUCTS: found.flops / 989e12, roofline.REST: 8e6 / 3.35e12}
    )
    assert found.collective_bytes == {"all-reduce": 4e6}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA H200", "h200"),
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU v5p", "tpu-v5p"),
    ],
)
def test_a_device_is_known_by_whole_words(kind, name):
    assert accelerator_of(kind) == ACCELERATORS.get(name)
