import collections
import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from scipy.special import softmax

import particlevit_jax
from foretrain.io import InputError
from particlevit_jax import checkpoints, inference


def test_released_weights_say_how_to_use_them(released):
    config = json.loads((released / "config.json").read_text())
    assert config["format_version"] == 1 and config["class_names"] == list("abcde")
    assert config["model"]["width"] == 16 and config["inputs"]["types"][3] == "none"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["model"] |= changes.pop("model", {})
    (folder / "config.json").write_text(json.dumps(config | changes))


DAMAGE = {
    "Git LFS pointer": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.x"),
    "cut off": lambda f: (f / "model.safetensors").write_bytes(
        (f / "model.safetensors").read_bytes()[:-9]
    ),
    r"has shape \(.*\), not": lambda f: edit_config(f, model={"width": 32}),
    "does not describe a ParticleViT": lambda f: edit_config(f, model={"heads": 0}),
    "holds a neuneu network": lambda f: edit_config(f, network="neuneu"),
    "[Uu]pgrade": lambda f: edit_config(f, format_version=99),
    r"config\.json": lambda f: (f / "config.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_weights_get_a_message(released, tmp_path, message):
    DAMAGE[message](folder := shutil.copytree(released, tmp_path / "copy"))
    with pytest.raises(InputError, match=message):
        particlevit_jax.load(folder)


def test_a_hub_id_is_fetched_by_the_hubs_client(released, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, revision, **_: asked.append((name, revision)) or released,
    )
    assert particlevit_jax.load("hf://owner/name@v1").class_names == list("abcde")
    assert asked == [("owner/name", "v1")]


def test_the_original_opens_without_pytorch(golden):
    program = (
        "import sys, particlevit_jax as p; p.load(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    assert (
        subprocess.run([sys.executable, "-c", program, golden / "pvit_final.pth"]).returncode == 0
    )


@pytest.mark.parametrize("wrapper", ["model_state_dict", "state_dict", "model"])
def test_the_original_opens_as_trainers_wrap_it(golden, tmp_path, wrapper):
    torch = pytest.importorskip("torch")
    tensors = torch.load(golden / "pvit_final.pth", weights_only=True)
    torch.save(
        {wrapper: {f"module.{k}": v for k, v in tensors.items()}, "epoch": 3}, tmp_path / "a.pt"
    )
    np.testing.assert_equal(
        checkpoints.ParticleViTWeights().read(tmp_path / "a.pt").params,
        checkpoints.ParticleViTWeights().read(golden).params,
    )


def test_a_pytorch_file_that_needs_code_or_is_cut_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"model": collections.Counter("ab")}, path := tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"asks to run collections\.Counter"):
        particlevit_jax.load(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="cut off"):
        particlevit_jax.load(path)


def test_export_does_not_replace_other_weights(foretrain, released, tmp_path):
    shutil.copytree(released, tmp_path, dirs_exist_ok=True)
    result = foretrain("export", "jets-small", "--out", tmp_path)
    assert result.status == 2 and "new --out" in result.err
    assert (tmp_path / "README.md").read_text() == "Random weights."


def test_score_keeps_the_input_order_and_the_rows_of_bad_jets(
    foretrain, released, random_jets, write_h5, tmp_path, monkeypatch
):
    monkeypatch.setattr("particlevit_jax.jets.formats.SCAN_JETS", 16)
    jets = random_jets(90)
    write_h5(tmp_path / "in" / "part_2.h5", jets.take(np.arange(50)), labels=False)
    with h5py.File(
        write_h5(tmp_path / "in" / "part_10.h5", jets.take(np.arange(50, 90))), "r+"
    ) as file:
        file["data"][20, 0, 0] = np.nan
    result = foretrain("score", released, tmp_path / "in", "--out", tmp_path / "scores.npz")
    assert result.status == 0 and "part_10.h5, row 20" in result.err
    expected = softmax(particlevit_jax.load(released)(jets), axis=1)
    expected[70] = np.nan
    np.testing.assert_allclose(
        np.load(tmp_path / "scores.npz")["probabilities"], expected, atol=1e-5
    )


def test_score_does_not_replace_a_file_of_jets(released, tmp_path):
    np.savez(path := tmp_path / "jets.npz", X=np.ones((2, 3, 4)))
    with pytest.raises(InputError, match="not a file of scores"):
        inference.score(released, path, path)
    assert list(np.load(path)) == ["X"]


def test_no_jets_and_bad_jets_in_memory(released, random_jets):
    tagger, padded = particlevit_jax.load(released), random_jets(3).padded()
    assert tagger(padded[:0]).shape == (0, 5)
    padded[1] = 0
    with pytest.warns(UserWarning, match="row 1, has no particles"):
        assert np.isnan(tagger(padded)).all(axis=1).tolist() == [False, True, False]
