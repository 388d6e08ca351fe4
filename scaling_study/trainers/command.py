"""Trains a study's runs with the user's own command, and reads what it leaves."""

import concurrent.futures
import contextlib
import dataclasses
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from foretrain.io import InputError, paths, terminal
from foretrain.io.errors import DivergedError
from foretrain.io.numbers import step_text
from foretrain.logs import finals
from foretrain.training import folder
from foretrain.training.config import refuse_changes
from foretrain.training.family import Size
from foretrain.training.hosts import stopping
from foretrain.training.hosts.workers import available_cores
from loss_curves.reading import Losses
from scaling_study import watching
from scaling_study.runner import Pool
from scaling_study.trainers import processes
from scaling_study.trainers.base import Run, Trainer

OUT, OUTPUT = "out", "output.log"
_EXITED = ".exited.json"  # So that a loss that must still be named costs no second training.
_SECONDS_BETWEEN_LOOKS = 2
_LAST_LINES = 6


def is_command(config: ConfigDict) -> bool:
    return "command" in config


@dataclasses.dataclass(frozen=True)
class CommandRun(Run):
    @property
    def shape(self) -> tuple[Size, int]:
        """Runs share nothing, so each can go to any worker."""
        return (*self.cell.size, hash(self.folder)), self.params

    def values(self, workdir: epath.Path) -> dict[str, Any]:
        """What the command's placeholders stand for."""
        out = os.path.abspath(workdir / self.folder / OUT)  # noqa: PTH100 (links stay as named)
        return {"run": self.name, "out": out, **self.config.fields}

    def request(self, workdir: epath.Path) -> dict[str, Any] | None:
        return None if self.config.command else self.values(workdir)

    def train(self, workdir: epath.Path) -> None:
        home = paths.writable_folder(workdir / self.folder)
        with stopping.requests():
            if self.config.command:
                with folder.sole_writer(home):
                    final: finals.Final | str = self._trained(workdir, home)
            else:
                while isinstance(final := self._final(home), str):
                    if not self.config.mesh.wait:
                        return
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                    processes.stop_if_asked()
        assert not isinstance(final, str)
        if not math.isfinite(final.loss):
            raise DivergedError(round(final.step) if final.step >= 0 else self.config.steps)
        spent = paths.read_json(home / _EXITED) if (home / _EXITED).exists() else {"seconds": 0.0}
        summary: dict[str, Any] = {
            "format_version": folder.FORMAT_VERSION,
            "val_loss": float(final.loss),
        }
        summary |= {"loss_name": final.name, "params": self.params, "flops": self.flops, **spent}
        paths.write_json(home / folder.SUMMARY, summary | {"steps": self.config.steps})

    def _trained(self, workdir: epath.Path, home: epath.Path) -> finals.Final:
        config = self.config
        command = processes.filled(config.command, self.values(workdir))
        watcher = watching.Watcher(workdir, self, config.logging.loss)
        meanwhile = watcher.poll if self.sealed_loss else lambda: None
        for _ in range(1 + config.mesh.retries):
            status = 0
            if not (home / _EXITED).exists():
                paths.writable_folder(home / OUT)
                with (
                    processes.gpus_of_its_own(config.fields.gpus) as gpus,
                    (home / OUTPUT).open("ab") as log,
                ):
                    began = time.monotonic()
                    status = processes.run(command, config.mesh.folder, gpus, log, meanwhile)
                if not status:
                    devices = max(config.fields.gpus * bool(gpus), 1)
                    spent = {"seconds": time.monotonic() - began, "devices": devices}
                    paths.write_json(home / _EXITED, spent)
            final = self._final(home)
            if not isinstance(final, str) and not (status and math.isfinite(final.loss)):
                return final
            fault = f"exited with status {status}" if status else final
            if fault == _NO_LOSS:
                break
            (home / _EXITED).unlink(missing_ok=True)
        output = (home / OUTPUT).read_bytes()[-2000:].decode(errors="replace")
        lines = [line.strip() for line in re.split(r"[\r\n]+", output) if line.strip()]
        raise InputError(
            f"{self.name} {fault}. Its output, in {home / OUTPUT}, ends: "
            f"{' | '.join(lines[-_LAST_LINES:]) or 'nothing'}. Mend that, and run the study again."
        )

    def _final(self, home: epath.Path) -> finals.Final | str:
        """Or what is wrong with it."""
        logging, steps = self.config.logging, self.config.steps
        try:
            final = finals.final_loss(
                [home / OUT, home / OUTPUT], logging.loss or None, logging.pattern
            )
        except finals.SeveralLossesError as error:
            if not (self.config.command and (home / _EXITED).exists()) and logging.loss:
                return "has not logged its loss"
            raise InputError(f'{error} Name it in the study\'s file, as loss = "NAME".') from None
        if final is None:
            return _NO_LOSS
        if final.log and not final.log.all_losses.empty and Losses.of(final.log, None).diverged:
            blown_up = min(Losses.of(final.log, None).diverged.values())
            final = final._replace(loss=math.nan, step=blown_up)
        end = self.tokens if final.step > 2 * steps else steps  # Some logs count tokens.
        if math.isfinite(final.loss) and final.falls_short_of(end):
            return (
                f"stopped short, or does not log its loss at the end: its last {final.name} is at "
                f"step {step_text(final.step)} of {step_text(end)}"
            )
        return final


_NO_LOSS = "left no loss in its folder, and printed none. Log one, or give a pattern that finds it"


class CommandTrainer(Trainer):
    """A size is its parameters and its place in the file."""

    run_type = CommandRun

    def __init__(self, config: ConfigDict) -> None:
        self.config, self.variables = config, config.variables
        sizes = [(size["params"], index) for index, size in enumerate(config.sizes)]
        self.sizes = sorted(sizes, key=self.flops_per_datum)
        has_own = any("lr" in size for size in config.sizes)
        self.takes_rate = "lr" in processes.placeholders(config.command or "{lr}") and not has_own
        if not self.takes_rate:
            config.study.tuning = ()
        self.about = f"Each was trained by this command: {config.command}" * bool(config.command)

    def params(self, size: Size) -> int:
        return size[0]

    def flops_per_datum(self, size: Size) -> float:
        return self.config.sizes[size[1]]["flops_per_token"]

    def label(self, size: Size) -> str:
        return f"s{size[1] + 1}-n{size[0]:.3g}".replace("+", "")

    def columns(self, size: Size) -> dict[str, Any]:
        return {k: v for k, v in self.config.sizes[size[1]].items() if k != "flops_per_token"}

    def configure(
        self, size: Size, role: str, settings: Mapping[str, Any], typical: float
    ) -> ConfigDict:
        config = ConfigDict({k: v for k, v in self.config.to_dict().items() if k != "study"})
        steps, batch, share = settings["steps"], settings["batch_size"], config.optimiser.warmup
        config.update({"steps": steps, "seed": settings["seed"]})
        config.optimiser.learning_rate = settings["rate"]
        own = {
            "steps": steps,
            "tokens": steps * batch,
            "tokens_per_step": batch,
            "seed": config.seed,
        }
        own |= {"lr": settings["rate"], "gpus": config.mesh.gpus[size[1]]}
        own["warmup"] = round(share if share >= 1 else max(share * steps, share > 0))
        config.fields = ConfigDict(config.fields.to_dict() | own | config.sizes[size[1]])
        return config

    @contextlib.contextmanager
    def pool(self, workers: int | None, most: int) -> Iterator[Pool]:
        """By default a run for each GPU, or else for each core."""
        cores = len(available_cores())
        workers = workers or len(processes.visible_gpus()) or cores
        with stopping.requests(), contextlib.ExitStack() as stack:
            if "OMP_NUM_THREADS" not in os.environ:
                os.environ["OMP_NUM_THREADS"] = str(max(cores // workers, 1))
                stack.callback(os.environ.pop, "OMP_NUM_THREADS")
            pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(workers))
            stack.callback(pool.shutdown, cancel_futures=True)
            yield pool

    def may_change(self, record: Mapping[str, Any], workdir: epath.Path) -> bool:
        """A slip in the file can be mended until a run has ended."""
        if "command" not in record["config"]:
            raise InputError(f"{workdir} holds a study of a model family. Choose a new --workdir.")
        try:
            refuse_changes(record["config"], self.config, workdir)
        except InputError:
            if any(
                paths.matching(workdir, f"runs/*/{n}") for n in (folder.SUMMARY, "diverged.json")
            ):
                raise
            if paths.matching(workdir, "runs/*"):
                aside = workdir / time.strftime("runs-before-%Y%m%d-%H%M%S")
                (workdir / "runs").rename(aside)
                terminal.say(
                    f"The file has changed and no run had ended, so their folders are in {aside}."
                )
            return True
        return False
