"""Full AdamW training steps of ParticleViT: packed in JAX, beside padded in JAX and in PyTorch.

    python benchmarks/particlevit_step.py [--json] [--sizes 32x2,128x4] [--against pytorch,padded]

Each side runs in a process of its own, on the same cores or GPU and the same jets, and is timed by
the wall clock. Our packing and feeding count, and the baselines' padding does not. Compilation is
left out. The jets have gamma-distributed multiplicities (mean 40, and about 100 at most in a batch
of 128), or are those of --jets.

Baselines: `pytorch` is eager float32, padded to the batch's longest jet. `pytorch-bucketed` sorts
each batch by length and takes it in `--buckets` parts, each padded to its own longest. With
`-compile`, either runs under torch.compile. `padded` is our own model with one jet a row. With
`bfloat16`, all but `padded` are also timed in that precision.
"""

import dataclasses
import importlib.util
import json
import sys
import time

import numpy as np
from measuring import option_parser, run_python

from foretrain.io import terminal

AGAINST = "pytorch,pytorch-bucketed,pytorch-compile,pytorch-bucketed-compile,padded,bfloat16"
BATCHES = 4  # Different ones, in turn.


def heads_for(width):
    return width // 64 if width > 128 else 4


def padded_batches(options):
    """(particles, labels), each padded to the longest jet of its batch."""
    random, size = np.random.default_rng(0), options.batch
    if options.jets:
        import particlevit_jax

        jets = particlevit_jax.read_jets(options.jets)
        pool = jets.padded(min(jets.counts.max(), 150))
    else:
        # The distribution's quantiles, so that no batch is lucky in its longest jet.
        counts = np.quantile(random.gamma(5, 8, 10**6), (np.arange(size) + 0.5) / size)
        counts = counts.round().clip(1, 150)
        pool = random.normal(size=(size, int(counts.max()), 9)).astype(np.float32)
        pool[..., 4] = random.integers(9, size=pool.shape[:2])
        pool[np.arange(pool.shape[1]) >= counts[:, None]] = 0
    chosen = [np.resize(random.permutation(len(pool)), size) for _ in range(BATCHES)]
    longest = [np.count_nonzero(pool[rows, :, 2], axis=1).max() for rows in chosen]
    return [
        (pool[rows, :slots], random.integers(210, size=size))
        for rows, slots in zip(chosen, longest, strict=True)
    ]


def seconds_per_call(call, budget):
    """The median, over at least three calls and `budget` seconds."""
    seconds = []
    while len(seconds) < 3 or sum(seconds) < budget:
        start = time.perf_counter()
        call(len(seconds))
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def bucketed(particles, labels, count):
    lengths = np.count_nonzero(particles[..., 2], axis=1)
    parts = np.array_split(np.argsort(lengths), count)
    return [(particles[rows, : lengths[rows].max()], labels[rows]) for rows in parts]


def time_pytorch(width, depth, dtype, side, options):
    import torch
    from pytorch_particlevit import ParticleViT

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ParticleViT(width, depth, heads_for(width)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    count = options.buckets if "bucketed" in side else 1
    forward = torch.compile(model, dynamic=count > 1 or None) if "compile" in side else model
    batches = [
        [tuple(map(torch.from_numpy, part)) for part in bucketed(*batch, count)]
        for batch in padded_batches(options)
    ]

    def step(number):
        optimiser.zero_grad()
        for part in batches[number % BATCHES]:
            particles, labels = (tensor.to(device) for tensor in part)
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = torch.nn.functional.cross_entropy(
                    forward(particles), labels, reduction="sum"
                )
            (loss / options.batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        loss.item()

    for number in {batch[-1][0].shape: n for n, batch in enumerate(batches)}.values():
        step(number)
    seconds = seconds_per_call(step, options.seconds)
    peak = {"megabytes": torch.cuda.max_memory_allocated() / 1e6} if device == "cuda" else {}
    return {"jets_per_second": options.batch / seconds, **peak}


def time_ours(width, depth, dtype, side, options):
    """Through the programs and the feed that `foretrain train` uses."""
    import jax

    from foretrain import training
    from foretrain.io.compilation import enable_compilation_cache
    from foretrain.training.hosts import feed
    from foretrain.training.resources import hardware
    from foretrain.training.sharding import make_mesh
    from foretrain.training.step import programs_for
    from particlevit_jax import Architecture, Jets, ParticleViT
    from particlevit_jax.losses import CrossEntropy
    from particlevit_jax.packing import Packer

    enable_compilation_cache()
    batches = [Jets.from_padded(*batch) for batch in padded_batches(options)]
    counts = np.concatenate([jets.counts for jets in batches])
    packer = Packer.for_jets(counts, counts.max())
    if side == "padded":
        packer = dataclasses.replace(packer, row_length=int(counts.max()) + 1, jets_per_row=1)
    architecture = Architecture(
        width, depth, heads_for(width), dtype=dtype, attention=options.attention
    )
    task = training.Task(ParticleViT, architecture, CrossEntropy(), None, {})
    task = dataclasses.replace(task, cpu_rows=packer.cpu_rows)
    config, device = training.default_config(), jax.devices()[0]
    config.batch_size = options.batch
    programs = programs_for(task, config, make_mesh(config.mesh, [device]))
    length = 8 if width < 100 or device.platform != "cpu" else 1
    rates = np.full(length, 1e-4, np.float32)

    def dispatch(number):
        nonlocal state
        rows = [packer.pack(batches[(number + k) % BATCHES])[0] for k in range(length)]
        span = feed.Span(range(length), rows, feed.shapes_of(rows), [])
        for stack, count in feed.stacks(span, programs, length):
            state, metrics = programs.advance(state, stack, rates, rates[0], np.int32(count))
        assert np.isfinite(np.asarray(metrics)).all()

    with jax.set_mesh(programs.mesh):
        state = programs.initialise(np.uint32(0))
        shapes = {packer.pack(jets)[0]["segments"].shape: n for n, jets in enumerate(batches)}
        for number in shapes.values():
            dispatch(number)
        speed = length * options.batch / seconds_per_call(dispatch, options.seconds)
    memory = device.memory_stats()
    if device.platform == "cpu":
        peak = hardware.measured_matmul_flops(device, 2048, np.float32)
    else:
        peak = hardware.peak_flops(device)
    flops = architecture.flops_per_jet(counts.mean(), np.square(counts).mean())
    found = {"jets_per_second": speed, "share_of_peak": speed * flops / peak}
    return found | ({"megabytes": memory["peak_bytes_in_use"] / 1e6} if memory else {})


def measure(size, side, dtype, arguments):
    """In a new process, so that each side has the cores to itself and its own peak memory."""
    cost, output = run_python(__file__, *arguments, "--one", size, side, dtype)
    return {"megabytes": cost["megabytes"]} | json.loads(output)


def compare(sizes, baselines, dtypes, arguments):
    if importlib.util.find_spec("torch") is None:
        terminal.say("PyTorch is not installed, so it is left out. The hf extra has it.")
        baselines = [name for name in baselines if not name.startswith("pytorch")]
    for size in sizes:
        for dtype in dtypes:
            ours = measure(size, "packed", dtype, arguments)
            plain = dtype == "float32"
            for side in (name for name in baselines if plain or name != "padded"):
                theirs = measure(size, side, dtype, arguments)
                yield {
                    "name": size if plain else f"{size} {dtype}",
                    "baseline": side if plain else f"{side}-{dtype}",
                    "speedup": ours["jets_per_second"] / theirs["jets_per_second"],
                    **ours,
                    **{f"baseline_{key}": value for key, value in theirs.items()},
                }


def print_cases(cases):
    fastest = {}
    for case in sorted(cases, key=lambda case: -case["speedup"]):
        if case["baseline"].startswith("pytorch"):
            fastest[case["name"]] = case
    for name, case in sorted(fastest.items()):
        print(f"{name}: {case['speedup']:.2f} times the fastest peer, {case['baseline']}.")
    columns = {
        "name": ("size", ""),
        "baseline": ("baseline", ""),
        "jets_per_second": ("ours, jets/s", ",.1f"),
        "baseline_jets_per_second": ("theirs", ",.1f"),
        "speedup": ("speed-up", ".2f"),
        "share_of_peak": ("of the matmul peak", ".0%"),
        "megabytes": ("ours, MB", ",.0f"),
        "baseline_megabytes": ("theirs", ",.0f"),
    }
    terminal.print_table(
        [title for title, _ in columns.values()],
        [[format(case[key], form) for key, (_, form) in columns.items()] for case in cases],
    )


def main():
    parser = option_parser(__doc__)
    parser.add_argument("--sizes", default="32x2,128x4,448x4", help="width x depth")
    parser.add_argument("--against", default=AGAINST)
    parser.add_argument("--jets", help="real jets, in any format that foretrain reads")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--buckets", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=4, help="to time each side for")
    parser.add_argument("--attention", default="xla", choices=("xla", "cudnn"))
    parser.add_argument("--one", nargs=3, metavar=("SIZE", "SIDE", "DTYPE"), help="time one side")
    options = parser.parse_args()

    if options.one:
        size, side, dtype = options.one
        width, depth = map(int, size.split("x"))
        timer = time_pytorch if side.startswith("pytorch") else time_ours
        print(json.dumps(timer(width, depth, dtype, side, options)))
        return
    against = options.against.split(",")
    if unknown := set(against) - set(AGAINST.split(",")):
        parser.error(f"--against takes any of {AGAINST}, and not {', '.join(unknown)}")
    dtypes = ["float32", *(name for name in against if name == "bfloat16")]
    baselines = [name for name in against if name != "bfloat16"]
    cases = list(compare(options.sizes.split(","), baselines, dtypes, sys.argv[1:]))
    terminal.print_json({"cases": cases}) if options.json else print_cases(cases)


if __name__ == "__main__":
    main()
