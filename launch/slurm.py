"""Submits `slurm.sh`: one job for a run, or a chain of jobs for a study."""

import collections
import dataclasses
import re
import shlex
import shutil
import subprocess
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

from foretrain.io import InputError, paths, terminal
from foretrain.io.errors import suggest
from launch import distributed

SCRIPT = Path(__file__).with_name("slurm.sh")
_READING_JOBS = {"design": "design", "prediction": "fit", "result": "report"}
_GPU_OPTIONS = r"-G|--[\w-]*gpu|--gres"
_CPUS_PER_GPU = 4
_LONGEST_WARNING = 300  # Seconds.


@dataclasses.dataclass(frozen=True)
class Site:
    """What a cluster needs of every job. A site file is TOML with these keys."""

    setup: Sequence[str] = ()  # Shell lines, run before the command.
    command: Sequence[str] = distributed.THIS_FORETRAIN  # Such as foretrain in a container.
    sbatch: Sequence[str] = ()  # Any other options, one to an item.
    array_limit: int = 0  # The most runs of a study at once; 0 is no limit.
    partition: str = ""
    account: str = ""
    cpu_partition: str = ""  # For a study's fit and report, which use no GPU.
    cpu_sbatch: Sequence[str] = ()  # Their options, in place of `sbatch`, with a `cpu_partition`.

    @classmethod
    def read(cls, path: paths.PathLike) -> "Site":
        try:
            settings = tomllib.loads(paths.as_path(path).read_bytes().decode("utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read the site file {path}: {error}. Give TOML.") from error
        defaults = dataclasses.asdict(cls())
        for key, value in settings.items():
            if key not in defaults:
                raise InputError(f"{path} sets {key}, which is unknown. {suggest(key, defaults)}")
            if isinstance(defaults[key], tuple):
                fits = isinstance(value, list) and all(isinstance(item, str) for item in value)
                wanted = 'a list of strings, like ["a", "b"]'
            elif isinstance(defaults[key], int):
                fits, wanted = type(value) is int and value >= 0, "a whole number from 0"
            else:
                fits, wanted = isinstance(value, str), "a string"
            if not fits:
                raise InputError(f"{path}: {key} is {value!r}. Give {wanted}.")
        for option in (*settings.get("sbatch", ()), *settings.get("cpu_sbatch", ())):
            if not option.startswith("-"):
                raise InputError(f'{path}: {option!r} is no sbatch option. Write "--qos=high".')
        return cls(**settings)

    def for_cpu_jobs(self) -> "Site":
        """A constraint or a quality of service that is meant for GPUs can get them refused."""
        shared = [option for option in self.sbatch if not re.match(_GPU_OPTIONS, option)]
        sbatch = self.cpu_sbatch if self.cpu_partition or self.cpu_sbatch else shared
        return dataclasses.replace(
            self, partition=self.cpu_partition or self.partition, sbatch=sbatch
        )


@dataclasses.dataclass(frozen=True)
class Resources:
    """A node's GPUs go to one process, which JAX's own Slurm detection would not do."""

    nodes: int = 1
    gpus_per_node: int = 0
    processes_per_node: int = 1
    cpus: int = 0  # For each process. By default four for each GPU.
    time: str = ""

    def enough_for(self, needs: Sequence[tuple[int, str]]) -> "Resources":
        """With the most GPUs and the longest time of these, where they state any."""
        time = max(filter(None, (time for _, time in needs)), key=_seconds, default=self.time)
        gpus = max(gpus for gpus, _ in needs) or self.gpus_per_node
        return dataclasses.replace(self, gpus_per_node=gpus, time=time)

    def options(self) -> list[str]:
        if self.gpus_per_node and self.processes_per_node > 1:
            raise InputError("One process drives a node's GPUs. Leave out --processes-per-node.")
        given = {
            "nodes": self.nodes,
            "ntasks-per-node": self.processes_per_node,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": self.cpus or _CPUS_PER_GPU * self.gpus_per_node,
            "time": self.time,
        }
        limit = _seconds(self.time) if self.time else 10 * _LONGEST_WARNING
        # Slurm may warn a minute early, so a very short job would requeue for ever.
        if limit >= 180:
            given["signal"] = f"TERM@{min(max(limit // 10, 30), _LONGEST_WARNING)}"
        return [f"--{name}={value}" for name, value in given.items() if value]


def _seconds(limit: str) -> int:
    parts = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if parts is None:
        raise InputError(f"--time is {limit!r}. Write minutes, or 4:00:00, or 2-00:00:00.")
    fields = [int(field) for field in parts[2].split(":")]
    units = (3600, 60, 1) if parts[1] or len(fields) == 3 else (60, 1)
    return 86_400 * int(parts[1] or 0) + sum(f * u for f, u in zip(fields, units, strict=False))


class Queue:
    """Submits jobs or, with `print_only`, prints shell lines that would."""

    def __init__(self, site: Site, print_only: bool = False) -> None:
        if not print_only and shutil.which("sbatch") is None:
            raise InputError("There is no sbatch here. Run this on the cluster, or add --print.")
        self.site, self.print_only = site, print_only

    def submit(
        self,
        name: str,
        command: Sequence[str],
        resources: Resources,
        *options: str,
        after: str = "",
        on_cpu: bool = False,
    ) -> str:
        """Returns the job's id. `after` is a dependency, such as afterok:ID."""
        site = self.site.for_cpu_jobs() if on_cpu else self.site
        placed = {"partition": site.partition, "account": site.account}
        head = ["sbatch", "--parsable", f"--job-name=foretrain-{name}", "--requeue"]
        head += ["--open-mode=append", *(f"--{k}={v}" for k, v in placed.items() if v)]
        head += [*resources.options(), *site.sbatch, *options]
        waiting = [f"--dependency={after}", "--kill-on-invalid-dep=yes"] if after else []
        tail = [str(SCRIPT), "\n".join(site.setup), *site.command, *command]
        if self.print_only:
            # Unquoted, because the dependency names the variable of an earlier line.
            print(f"{name}=$({' '.join([shlex.join(head), *waiting, shlex.join(tail)])})")
            return f"${{{name}%%;*}}"
        done = subprocess.run([*head, *waiting, *tail], capture_output=True, text=True)
        if done.returncode:
            raise InputError(
                f"Slurm refused the {name} job: {done.stderr.strip()}. Check the options and the "
                "site file. --print shows the command."
            )
        job = done.stdout.strip().partition(";")[0]  # A cluster's name may follow.
        print(f"Submitted {name} as job {job}.")
        return job

    def submit_study(
        self,
        command: Sequence[str],
        resources: Resources,
        steps: Sequence[tuple[str, Sequence[int]]],
        without_gpu: Sequence[str] = (),
        own: Mapping[int, Resources] | None = None,
    ) -> None:
        """`steps` are stages with the numbers of their runs, and values of --until with none.

        Runs with their `own` resources go out as an array for each kind.
        """
        # These only read results, so they need neither a GPU nor the kernels that need one.
        reading = [*command, "--no-train", *without_gpu]
        limit = f"%{self.site.array_limit}" if self.site.array_limit else ""
        job = ""
        for stage, runs in steps:
            if runs:
                kinds, after = collections.defaultdict(list), job and f"afterok:{job}"
                for run in runs:
                    kinds[(own or {}).get(run, resources)].append(run)
                arrays = [
                    self.submit(
                        f"{stage}_{k}" if k else stage,
                        command,
                        kind,
                        f"--array={_ranges(some)}{limit}",
                        after=after,
                    )
                    for k, (kind, some) in enumerate(kinds.items())
                ]
                job = ":".join(arrays)
            else:
                # This starts even if a run has failed, to name it.
                name, after = _READING_JOBS[stage], job and f"afterany:{job}"
                small = Resources(cpus=resources.cpus * (stage == "design"), time=resources.time)
                job = self.submit(
                    name, [*reading, f"--until={stage}"], small, after=after, on_cpu=True
                )
        if not self.print_only:
            terminal.say("If a run fails, the same command submits only what is left.")


def _ranges(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as 0-2,5-5."""
    present = set(numbers)
    starts = (number for number in numbers if number - 1 not in present)
    ends = (number for number in numbers if number + 1 not in present)
    return ",".join(f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
