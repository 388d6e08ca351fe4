"""The bytes that a GPU's training step moves, from its compiled kernels, with no GPU.

    python benchmarks/gpu_estimate.py [--json] [--sizes M,L] [--accelerator h100]

It needs the cuda-compiler extra. Each of eight devices has 512 jets of `jets_pretrain`. The
baseline is the same step with XLA's attention. Times and utilisations are estimates.
"""

import os
import sys

from measuring import option_parser

from foretrain.io import terminal

DEVICES, JETS = 8, 512


def estimated(size, attention, accelerator):
    import particlevit_jax
    from foretrain.training.resources.preview import preview
    from launch.config_files import load_config

    config = load_config(f"jets_pretrain:{size}")
    config.batch_size, config.model.attention = DEVICES * JETS, attention
    task = particlevit_jax.ParticleViTFamily().stand_in_task(config)
    if (found := preview(task, config, accelerator, DEVICES)) is None:
        sys.exit("There is no compiler for that GPU. Install the cuda-compiler extra.")
    return {
        "gigabytes": found.estimate.bytes / 1e9,
        "seconds": sum(found.estimate.seconds.values()),
        "utilisation": found.utilisation,
        "memory_gigabytes": found.memory.total / 1e9,
    }


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--sizes", default="S,M,L")
    parser.add_argument("--accelerator", default="h100")
    options, cases = parser.parse_args(), []
    os.environ["JAX_PLATFORMS"] = "cpu"
    for size in options.sizes.split(","):
        ours, plain = (estimated(size, kernel, options.accelerator) for kernel in ("auto", "xla"))
        case = {"name": size, "baseline": "xla", "speedup": plain["seconds"] / ours["seconds"]}
        cases.append(case | ours | {f"baseline_{key}": value for key, value in plain.items()})
    if options.json:
        terminal.print_json({"cases": cases})
        return
    forms = {"gigabytes": ".1f", "utilisation": ".1%", "memory_gigabytes": ".1f"}
    terminal.print_table(
        ("size", "attention", "GB moved", "estimated utilisation", "GB of memory"),
        [
            (case["name"], kernel, *(format(case[prefix + k], form) for k, form in forms.items()))
            for case in cases
            for kernel, prefix in (("cuDNN", ""), ("XLA", "baseline_"))
        ],
    )


if __name__ == "__main__":
    main()
