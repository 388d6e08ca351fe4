"""What a study's stages took, and what its targets will take."""

from collections.abc import Sequence

from etils import epath

from foretrain.io import paths
from foretrain.training import folder
from scaling_study.runner import Job
from scaling_study.trainers.base import Run

_STATE_BYTES = 12  # For each parameter: itself and AdamW's two moments. Muon needs less.


def spent(workdir: epath.Path, jobs: Sequence[Job]) -> dict[str, float]:
    """`hours` are those of the training steps, times the devices. A CPU process is one device."""
    cost = {"runs": len(jobs), "flops": 0.0, "hours": 0.0, "bytes": 0.0}
    for home in (workdir / job.folder for job in jobs):
        cost["bytes"] += _stored_bytes(home)
        if (home / folder.SUMMARY).exists():
            summary = paths.read_json(home / folder.SUMMARY)
            cost["flops"] += summary["flops"]
            cost["hours"] += summary["seconds"] * _devices(home) / 3600
    return cost


def expected(
    workdir: epath.Path, ladder: Sequence[Run], targets: Sequence[Run]
) -> dict[str, float]:
    """At the best FLOP/s of the ladder. Larger models use a device better, so this errs high."""
    speed, log_bytes = 0.0, 0.0
    for run in ladder:
        home, outcome = workdir / run.folder, run.outcome(workdir) or {}
        if outcome.get("examples_per_second"):
            flops_per_second = outcome["examples_per_second"] * run.flops / run.tokens
            speed = max(speed, flops_per_second / _devices(home))
            log_bytes = max(log_bytes, (home / folder.METRICS).stat().length / run.config.steps)
        elif outcome.get("seconds"):
            speed = max(speed, run.flops / outcome["seconds"] / _devices(home))
    flops = sum(run.flops for run in targets)
    storage = sum(
        _STATE_BYTES * run.params * run.config.get("checkpoint", {"keep": 1})["keep"]
        + log_bytes * run.config.steps
        for run in targets
    )
    hours = flops / speed / 3600 if speed else 0.0
    return {"runs": len(targets), "flops": flops, "hours": hours, "bytes": storage}


def _stored_bytes(home: epath.Path) -> int:
    """In a bucket, one listing gives every size, and `walk` would lose the paths' scheme."""
    if not paths.is_remote(home):
        return sum((at / name).stat().length for at, _, names in home.walk() for name in names)
    import fsspec

    files, path = fsspec.url_to_fs(str(home))
    return files.du(path)


def _devices(home: epath.Path) -> int:
    summary = paths.read_json(home / folder.SUMMARY)
    is_ours = "loss_name" not in summary
    return folder.read_record(home)["devices"]["count"] if is_ours else summary.get("devices", 1)
