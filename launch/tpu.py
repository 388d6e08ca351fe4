"""Runs a subcommand on every worker of a TPU VM slice, through `gcloud`."""

import contextlib
import dataclasses
import hashlib
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from foretrain.io import InputError, terminal
from launch import distributed

_ARCHIVE = "foretrain-code.tar.gz"
_POLL_SECONDS = 30
_LOST = ("SUSPENDING", "SUSPENDED")  # What a queued resource becomes when it is preempted.
_PREEMPTION_POLLS = 4  # The state can lag behind the broken connection.


@dataclasses.dataclass(frozen=True)
class Pod:
    """With an `accelerator`, a queued resource that is requested if need be. Else, a TPU VM."""

    name: str
    zone: str
    project: str = ""
    accelerator: str = ""  # Such as v5litepod-256.
    runtime: str = ""
    slices: int = 1
    spot: bool = False
    data_disk: str = ""  # As projects/PROJECT/zones/ZONE/disks/NAME.

    def __post_init__(self) -> None:
        queued = self.accelerator or self.runtime or self.spot or self.slices > 1
        if queued and not (self.accelerator and self.runtime):
            raise InputError(
                "Queueing for a slice needs --accelerator-type and --runtime-version, such as "
                "v5litepod-256 and v2-alpha-tpuv5-lite. Give both."
            )

    def gcloud(self, verb: str, *options: str) -> list[str]:
        group = "queued-resources" if self.accelerator else "tpu-vm"
        where = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        return ["gcloud", "compute", "tpus", group, verb, self.name, *where, *options]

    def create(self) -> list[str]:
        kind = [f"--accelerator-type={self.accelerator}", f"--runtime-version={self.runtime}"]
        nodes = [f"--node-id={self.name}"]
        if self.slices > 1:
            nodes = [f"--node-count={self.slices}", f"--node-prefix={self.name}"]
        disk = [f"--data-disk=source={self.data_disk},mode=read-only"] * bool(self.data_disk)
        return self.gcloud("create", *kind, *nodes, *disk, *["--spot"] * self.spot)

    def describe(self) -> list[str]:
        return self.gcloud("describe", "--format=value(state.state)")

    def delete(self) -> list[str]:
        return self.gcloud("delete", "--force", "--quiet")

    def upload(self, archive: Path) -> list[str]:
        copy = self.gcloud("scp", "--worker=all", *["--node=all"] * bool(self.accelerator))
        copy[5:6] = [str(archive), f"{self.name}:{_ARCHIVE}"]
        return copy

    def ssh(self, command: Sequence[str], setup: Sequence[str], code: bool = False) -> list[str]:
        """A new attempt at the command, however often gcloud repeats it."""
        # Naming the platforms makes a missing TPU an error, and not a slow run on the CPU.
        variables = f"{distributed.COORDINATOR}=tpu JAX_PLATFORMS=tpu,cpu"
        if not (shared := distributed.is_shared(command)):
            variables = "JAX_PLATFORMS=cpu"
        # pip puts commands there, and a shell without a login does not look.
        lines = ["set -e", 'PATH="$HOME/.local/bin:$PATH"', _script("tpu_setup.sh")]
        lines += ["mount_data"] * bool(self.data_disk)
        lines += [f"install_code {_ARCHIVE} {sys.version_info[0]}.{sys.version_info[1]}"] * code
        script = "\n".join(
            [*lines, *setup, f"{variables} exec {shlex.join(['foretrain', *command])}"]
        )
        job = hashlib.sha256(script.encode()).hexdigest()
        return self._on_workers(shared, job, uuid.uuid4().hex, script)

    def stop(self) -> list[str]:
        return self._on_workers(True)

    def _on_workers(self, every: bool, *arguments: str) -> list[str]:
        line = shlex.join(["bash", "-c", _script("tpu_worker.sh"), "_", *arguments])
        options = [f"--worker={'all' if every else 0}", f"--command={line}"]
        # `queued-resources ssh` starts 64 workers at most, and waits for them to end.
        nodes = [f"{self.name}-{n}" for n in range(self.slices)] if self.slices > 1 else [self.name]
        first, *others = (
            Pod(node, self.zone, self.project).gcloud("ssh", *options)
            for node in (nodes if every else nodes[:1])
        )
        if not others:
            return first
        starts = [f"{shlex.join(each)} & started+=($!)" for each in (first, *others)]
        waits = (
            'for each in "${started[@]}"; do wait "$each" || status=$?; done; exit "${status:-0}"'
        )
        return ["bash", "-c", "\n".join([*starts, waits])]

    def state(self) -> str:
        """Empty if there is no such queued resource."""
        done = subprocess.run(self.describe(), capture_output=True, text=True)
        return "" if done.returncode else done.stdout.strip()


def launch(
    command: Sequence[str],
    pod: Pod,
    setup: Sequence[str] = (),
    *,
    print_only: bool = False,
    code: str = "",
) -> int:
    """Returns the subcommand's status. A spot slice that is preempted is requested again.

    `code` is a checkout of foretrain to install on every worker, in which the command then runs.
    """
    if code and not Path(code, "pyproject.toml").is_file():
        raise InputError(f"--code {code} has no pyproject.toml. Give your checkout of foretrain.")
    if print_only:
        _print(command, pod, setup, code)
        return 0
    if shutil.which("gcloud") is None:
        raise InputError("There is no gcloud here. Install the Google Cloud CLI, or add --print.")
    with contextlib.ExitStack() as stack:
        archive = Path(stack.enter_context(tempfile.TemporaryDirectory()), _ARCHIVE)
        if code and subprocess.call(_pack(code, archive), shell=True, executable="bash"):
            raise InputError(f"Cannot pack {code}, which must be a git checkout. See above.")
        if pod.accelerator:
            stack.callback(
                terminal.say, f"The slice is billed until you run: {shlex.join(pod.delete())}"
            )
        while True:
            if pod.accelerator:
                _wait_until_active(pod)
            status = subprocess.call(pod.upload(archive)) if code else 0
            try:
                status = status or _call_until_signalled(pod.ssh(command, setup, bool(code)))
            except KeyboardInterrupt:
                terminal.say("Stopping the workers, which save first.")
                return subprocess.call(pod.stop()) or 128 + signal.SIGTERM
            if not (status and pod.spot and _was_preempted(pod)):
                return status
            terminal.say(f"{pod.name} was preempted. The run resumes on its replacement.")


def _call_until_signalled(arguments: Sequence[str]) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return subprocess.call(arguments)
    finally:
        signal.signal(signal.SIGTERM, before)


def _pack(code: str, archive: Path) -> str:
    """What git does not ignore, so that new files go and run folders stay."""
    files = "git ls-files -z --cached --others --exclude-standard"
    tar = f"tar --null --ignore-failed-read -T - -czf {shlex.quote(str(archive))}"
    return f"(set -o pipefail; cd {shlex.quote(code)} && {files} | {tar})"


def _print(command: Sequence[str], pod: Pod, setup: Sequence[str], code: str) -> None:
    if pod.accelerator:
        print(shlex.join(pod.create()))
        print(f'until [ "$({shlex.join(pod.describe())})" = ACTIVE ]; do sleep 30; done')
    if code:
        archive = Path(tempfile.gettempdir(), _ARCHIVE)
        print(_pack(code, archive), shlex.join(pod.upload(archive)), sep="\n")
    print(shlex.join(pod.ssh(command, setup, bool(code))))


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _wait_until_active(pod: Pod) -> None:
    shown = None
    while (state := pod.state()) != "ACTIVE":
        if state == "FAILED":
            raise InputError(f"The request {pod.name} has failed. Delete it, and try another zone.")
        if state in ("", "SUSPENDED"):  # A suspended request has no machines, and never will.
            action = pod.delete() if state else pod.create()
            if subprocess.call(action):
                raise InputError(f"`{shlex.join(action)}` failed. See gcloud's message above.")
        elif state != shown:
            terminal.say(f"{pod.name} is {(shown := state)}.")
        time.sleep(_POLL_SECONDS)


def _was_preempted(pod: Pod) -> bool:
    for _ in range(_PREEMPTION_POLLS):
        if pod.state() in _LOST:
            return True
        time.sleep(_POLL_SECONDS)
    return False
