"""The real step, compiled for GPUs and lowered for a TPU, with neither at hand."""

import json
import math
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
JETS = ["--config", "jets_pretrain:S", "--config.batch_size=4096"]
SCORES = ["--config", "neuneu_paper", "--config.batch_size=1048"]


@pytest.fixture
def dry_run(foretrain, tmp_path):
    pytest.importorskip("jax_cuda12_plugin", reason="needs the cuda-compiler extra")

    def run(*options):
        hlo = tmp_path / "step.txt"
        result = foretrain("dry-run", "--devices", 8, "--hlo", hlo, "--json", *options)
        found = json.loads(result.out)
        assert found["compiled_for"] == "cuda", found["notes"]
        return found, hlo.read_text()

    return run


@pytest.mark.parametrize("mesh", ["fsdp=1", "fsdp=8", "tensor=2"])
@pytest.mark.parametrize(
    "network", [[*JETS, "--config.model.heads=4"], SCORES], ids=["jets", "scores"]
)
def test_no_mesh_of_eight_h100s_gathers_a_whole_batch(dry_run, network, mesh):
    found, hlo = dry_run(*network, f"--config.mesh.{mesh}")
    assert found["fits"] and 0 < found["utilisation"] < 1
    assert ("__cudnn$fmha" in hlo) == (network != SCORES)
    assert ("all-gather" in hlo) >= (mesh == "fsdp=8")
    # A batch's arrays have hundreds of rows on each device, and only weights may be gathered.
    rows = int(re.search(r'= \w+\[\d+,(\d+).* parameter.*op_name="batches', hlo)[1])
    whole = rows * 8 // found["mesh"]["tensor"]
    for shapes in re.findall(r"= (.*?) all-gather(?:-start)?\(", hlo):
        for axes in re.findall(r"\[([\d,]+)\]", shapes):
            sizes = list(map(int, axes.split(",")))
            assert whole not in sizes and math.prod(sizes) <= found["params"], shapes


@pytest.mark.parametrize("accelerator", ["a100", "h200", "b200"])
def test_other_gpus_compile(dry_run, accelerator):
    found, _ = dry_run(*JETS, "--config.model.depth=2", "--accelerator", accelerator)
    assert found["attention"] == "cudnn" and found["estimate"]["collective_bytes"]


FOR_A_TPU = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 8)
import foretrain
from foretrain.training import find_family, kernels
from foretrain.training.resources import memory
for mesh in ({}, {"mesh.fsdp": 8}, {"mesh.tensor": 2}):
    config = foretrain.load_config(sys.argv[1], mesh)
    task = find_family(config).stand_in_task(config)
    for name in kernels.candidates(task, "tpu"):
        task = kernels.with_kernel(task, name)
    text = memory.lowered(task, config, None, lowering_platforms=("tpu",))[0].as_text()
    print("tpu_custom_call" in text, "all_gather" in text)
"""


@pytest.mark.parametrize(
    ("config", "is_fused"), [("jets_pretrain:M", True), ("neuneu_paper", False)]
)
def test_every_mesh_lowers_for_a_tpu(config, is_fused):
    output = subprocess.check_output([sys.executable, "-c", FOR_A_TPU, config], text=True)
    assert output.splitlines() == [f"{is_fused} False"] * 3
