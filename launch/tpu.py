"""Runs a subcommand on every worker of a TPU VM slice, through `gcloud`."""

import dataclasses
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence

from foretrain.io import InputError, terminal
from launch import distributed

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
        return self.gcloud("create", *kind, *nodes, *["--spot"] * self.spot)

    def describe(self) -> list[str]:
        return self.gcloud("describe", "--format=value(state.state)")

    def delete(self) -> list[str]:
        return self.gcloud("delete", "--force", "--quiet")

    def ssh(self, command: Sequence[str], setup: Sequence[str]) -> list[str]:
        # Naming the platforms makes a missing TPU an error, and not a slow run on the CPU.
        variables = f"{distributed.COORDINATOR}=tpu JAX_PLATFORMS=tpu,cpu"
        workers = ["--worker=all"]
        if not distributed.is_shared(command):
            variables, workers = "JAX_PLATFORMS=cpu", ["--worker=0"]
        elif self.accelerator:  # By default it starts 64 workers and waits for them to end.
            workers += ["--node=all", "--batch-size=4096"]
        start = f"{variables} {shlex.join(['foretrain', *command])}"
        # pip puts commands there, and a shell without a login does not look.
        lines = ["set -e", 'PATH="$HOME/.local/bin:$PATH"', *setup, start]
        return self.gcloud("ssh", *workers, "--command=" + "\n".join(lines))

    def state(self) -> str:
        """Empty if there is no such queued resource."""
        done = subprocess.run(self.describe(), capture_output=True, text=True)
        return "" if done.returncode else done.stdout.strip()


def launch(
    command: Sequence[str], pod: Pod, setup: Sequence[str] = (), *, print_only: bool = False
) -> int:
    """Returns the subcommand's status. A spot slice that is preempted is requested again."""
    ssh = pod.ssh(command, setup)
    if print_only:
        if pod.accelerator:
            print(shlex.join(pod.create()))
            print(f'until [ "$({shlex.join(pod.describe())})" = ACTIVE ]; do sleep 30; done')
        print(shlex.join(ssh))
        return 0
    if shutil.which("gcloud") is None:
        raise InputError("There is no gcloud here. Install the Google Cloud CLI, or add --print.")
    if not pod.accelerator:
        return subprocess.call(ssh)
    try:
        while True:
            _wait_until_active(pod)
            status = subprocess.call(ssh)
            if not (status and pod.spot and _was_preempted(pod)):
                return status
            terminal.say(f"{pod.name} was preempted. The run resumes on its replacement.")
    finally:
        terminal.say(f"The slice is billed until you run: {shlex.join(pod.delete())}")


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
