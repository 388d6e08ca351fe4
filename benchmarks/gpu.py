"""Everything that is measured on a GPU, in one command.

    python benchmarks/gpu.py [--json] [--rehearse]

cuDNN attention's outputs and gradients against XLA's, the utilisation of each size of the
pre-training ladder under each, by the clock and by the estimate, and the feed on this machine's
cores. Those need JAX, Flax, Optax, Orbax and NumPy, and these few megabytes, which can be carried
in beside the checkout:

    pip install --no-deps --target .carried ml-collections filelock platformdirs safetensors h5py

Where they are installed, it also times PyTorch's steps (torch), the refits (pandas and SciPy), and
the demo (all of foretrain's dependencies).
"""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CARRIED = [str(ROOT), str(ROOT / ".carried")]
sys.path += CARRIED
os.environ["PYTHONPATH"] = os.pathsep.join(
    [*filter(None, [os.environ.get("PYTHONPATH")]), *CARRIED]
)

import particlevit_step  # noqa: E402
from measuring import option_parser, run_python  # noqa: E402

from foretrain.io import terminal  # noqa: E402

LADDER = {"320x3": "S", "512x5": "M", "768x8": "B", "1024x10": "L", "1536x15": "XL"}
PEERS = ("pytorch", "pytorch-compile", "pytorch-bucketed")


def has(*packages):
    return all(map(importlib.util.find_spec, packages))


def kernel_differences(kernel):
    """From XLA's, over the largest value: of the loss and the worst gradient, with packed masks."""
    import jax
    import numpy as np

    import particlevit_jax
    from foretrain.training.task import network

    config, found = particlevit_jax.default_config(), []
    config.model.update(width=128, depth=2, heads=2, dtype="bfloat16")
    for config.model.attention in ("xla", kernel):
        task = particlevit_jax.ParticleViTFamily().stand_in_task(config)
        model, batch = network(task.model, task.architecture), task.batches(0, 0, 1)
        batch["particles"][..., :4] *= np.random.default_rng(0).normal(
            size=(*batch["segments"].shape, 4)
        )
        loss = jax.value_and_grad(lambda p, b, t=task, m=model: t.loss(m.bind(p), b)["loss"])
        found.append(jax.jit(loss)(jax.jit(model.initialise)(0), batch))
    loss, gradients = jax.tree.map(
        lambda a, b: float(abs(a - b).max() / (abs(a).max() + 1e-9)), *found
    )
    return {"loss": loss, "gradients": max(gradients.values())}


def estimated_utilisation(size, kernel):
    """None on a device that has no entry among the accelerators."""
    import gpu_estimate
    import jax

    from foretrain.io.accelerators import ACCELERATORS, accelerator_of

    here = accelerator_of(jax.devices()[0].device_kind)
    names = [name for name, chip in ACCELERATORS.items() if chip == here and chip.gpu]
    return gpu_estimate.estimated(LADDER[size], kernel, names[0])["utilisation"] if names else None


def feed_rates(counts):
    import readers

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        readers.write_corpus(Path(scratch, "jets"), {})
        return {count: readers.with_workers(Path(scratch, "jets"), count) for count in counts}


def in_a_process(function, *arguments):
    """JAX would keep most of the GPU's memory in this one."""
    return json.loads(run_python(__file__, "--one", function, json.dumps(arguments))[1])


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at the smallest size, on a CPU")
    parser.add_argument("--one", nargs=2, metavar=("FUNCTION", "ARGUMENTS"), help="one measure")
    options = parser.parse_args()
    if options.one:
        print(json.dumps(globals()[options.one[0]](*json.loads(options.one[1]))))
        return
    backend = run_python("-c", "import jax; print(jax.default_backend())")[1].strip()
    if backend != "gpu" and not options.rehearse:
        sys.exit("JAX sees no GPU. Install the cuda extra, or add --rehearse.")
    sizes, ladder, kernels = ("32x2", "128x4", "448x4"), LADDER, ("xla", "cudnn")
    batch, workers = ("--batch", "512"), (1, 2, 4, 8, 15)
    if options.rehearse:
        sizes, ladder, kernels, batch, workers = (
            sizes[:1],
            list(ladder)[:1],
            kernels[:1],
            ("--seconds", "1"),
            (1,),
        )

    result = {"cases": [], "kernels": in_a_process("kernel_differences", kernels[-1])}
    result["utilisation"] = [
        {"name": size, "attention": kernel}
        | {"estimate": in_a_process("estimated_utilisation", size, kernel)}
        | particlevit_step.measure(size, "packed", "bfloat16", (*batch, "--attention", kernel))
        for size in ladder
        for kernel in kernels
    ]
    result["feed"] = in_a_process("feed_rates", workers)
    if has("torch"):
        result["cases"] += particlevit_step.compare(sizes, PEERS, ["bfloat16"], batch)
    if has("pandas", "pyarrow", "scipy", "typer", "matplotlib", "jinja2") and not options.rehearse:
        result["cases"] += json.loads(
            run_python(ROOT / "benchmarks/refits.py", "--json", "--quick")[1]
        )["cases"]
        with tempfile.TemporaryDirectory() as scratch:
            result["demo_seconds"] = run_python("-m", "launch", "demo", "--workdir", scratch)[0][
                "seconds"
            ]
    if options.json:
        terminal.print_json(result)
        return
    print(
        "Between kernels, the loss differs by {loss:.1e} and gradients by {gradients:.1e}.".format(
            **result["kernels"]
        )
    )
    terminal.print_table(
        ("size", "attention", "jets/s", "utilisation", "estimated"),
        [
            (
                u["name"],
                u["attention"],
                f"{u['jets_per_second']:,.0f}",
                *("" if u[k] is None else f"{u[k]:.0%}" for k in ("share_of_peak", "estimate")),
            )
            for u in result["utilisation"]
        ],
    )
    terminal.print_table(
        ("workers", "jets/s"), [(k, f"{v:,.0f}") for k, v in result["feed"].items()]
    )
    terminal.print_table(
        ("case", "baseline", "speed-up"),
        [(c["name"], c["baseline"], f"{c['speedup']:.2f}") for c in result["cases"]],
    )
    if "demo_seconds" in result:
        print(f"The demo took {result['demo_seconds']:.0f} s.")


if __name__ == "__main__":
    main()
