"""What runs on a node: our own command, as a child that can't outlive the channel to the driver.

| From the driver | From the host |
| --- | --- |
| `module`: one of the user's files | `hello`: who it is |
| `chunk`, `commit`: the run to resume | `chunk`, `commit`: what the chief has written |
| `start`: the command line | `output`: lines of the command's stdout or stderr |
| `stop`: save and exit; `kill` | `exit`: its status, and its error's message |
"""

import contextlib
import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from neurst_like.cluster import secret
from neurst_like.cluster.ports import reserved_addresses
from neurst_like.errors import TrainingError
from neurst_like.launch.channel import Channel, wait_for_any
from neurst_like.launch.job import ERROR_FILE
from neurst_like.launch.listener import connect
from neurst_like.launch.local.process import die_with
from neurst_like.launch.pools.project import ROOT, Project
from neurst_like.launch.pools.transfer import COPY_EVENTS, Receiver, Sender
from neurst_like.launch.signals import STOP_SIGNALS

MODEL_DIR = "\0model_dir\0"
"""A placeholder in an argument, for the folder in which the host trains."""

RUN, CWD = "run", "cwd"
"""The folders that are copied to the driver: the run's, and the working directory."""

_CONNECT_SECONDS = 60.0
_COPY_SECONDS = 15.0


def version() -> str:
    return importlib.metadata.version("neurst-like")


def serve(driver: tuple[str, int], key: str, index: int, gpus: str) -> None:
    """Is host `index` of one attempt, until the driver hangs up."""
    try:
        channel = connect(*driver, key, _CONNECT_SECONDS)
    except OSError as error:
        place = f"{driver[0]}:{driver[1]}"
        raise TrainingError(f"{socket.gethostname()} can't reach the driver at {place}.") from error
    with (
        contextlib.closing(channel),
        tempfile.TemporaryDirectory(prefix="neurst-like-", ignore_cleanup_errors=True) as scratch,
        reserved_addresses(channel.own_address, 1) as (coordinator,),
        contextlib.suppress(ConnectionError),  # The driver has hung up.
    ):
        channel.keep_alive()
        node = f"{socket.gethostname()}, {channel.own_address}"
        channel.send("hello", index=index, node=node, coordinator=coordinator, version=version())
        variables = {"CUDA_VISIBLE_DEVICES": gpus, secret.VARIABLE: key}
        status, message = _run_command(channel, Path(scratch).resolve(), index == 0, variables)
        channel.send("exit", status=status, error=message)
        while True:  # Stay, so that the driver can tell a failed command from a lost node.
            channel.wait()


def _run_command(
    channel: Channel, scratch: Path, chief: bool, variables: dict[str, str]
) -> tuple[int | None, str | None]:
    """Returns the exit status, None if the driver killed it, and the error that it reported."""
    folder = scratch / "model_dir"
    folder.mkdir()
    receiver, modules = Receiver(folder), {}
    while (start := channel.wait())["event"] != "start":
        if start["event"] == "kill":
            return None, None
        if start["event"] == "module":
            modules[start["path"]] = start["payload"]
        elif start["event"] in COPY_EVENTS:
            receiver.take(start)
    root = Project(start["cwd"], modules).unpack(scratch / "project")
    cwd = Path(root + start["cwd"])
    run, made = Sender(folder, RUN), Sender(cwd, CWD)
    senders = [run] * bool(chief and start["model_dir"]) + [made] * bool(chief and root)
    for sender in senders:
        sender.pass_over()

    output = _Output(scratch, {str(folder): start["model_dir"], str(scratch / "project"): ""})
    arguments = [a.replace(ROOT, root).replace(MODEL_DIR, str(folder)) for a in start["arguments"]]
    copied = time.monotonic()
    with _child(arguments, cwd, variables, output) as child:
        while (status := child.poll()) is None:
            wait_for_any([channel])
            events = [message["event"] for message in channel.receive()]
            if channel.closed:
                raise ConnectionError
            if "kill" in events:
                break
            if "stop" in events:
                child.terminate()
            output.send(channel)
            due = time.monotonic() > copied + _COPY_SECONDS
            if run in senders and (due or run.has_new_checkpoint()):
                run.send(channel)
                copied = time.monotonic()
    output.send(channel, last=True)
    for sender in senders:
        sender.send(channel)
    return status, output.error()


class _Output:
    """What the command prints. It goes to files, since a pipe would fill during a long copy.

    `names` maps this host's temporary folders to the names by which the user knows them.
    """

    def __init__(self, folder: Path, names: dict[str, str]) -> None:
        self.folder = folder
        self._names = names
        self._sent = {"stdout": 0, "stderr": 0}

    def send(self, channel: Channel, last: bool = False) -> None:
        """Sends the new lines. An unfinished one waits, unless this is the `last` call."""
        for stream, sent in self._sent.items():
            with (self.folder / stream).open("rb") as file:
                file.seek(sent)
                data = file.read()
            if data := data if last else data[: data.rfind(b"\n") + 1]:
                self._sent[stream] += len(data)
                channel.send("output", stream=stream, text=self._text(data).removesuffix("\n"))

    def error(self) -> str | None:
        path = self.folder / "error"
        return self._text(path.read_bytes()) if path.exists() else None

    def _text(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        for ours, theirs in self._names.items():
            text = text.replace(ours, theirs)
        return text


@contextlib.contextmanager
def _child(
    arguments: list[str], cwd: Path, variables: dict[str, str], output: _Output
) -> Iterator[subprocess.Popen[bytes]]:
    parent, folder = os.getpid(), output.folder

    def prepare() -> None:
        die_with(parent)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", "neurst_like", *arguments],
            cwd=cwd,
            env={**os.environ, **variables, ERROR_FILE: str(folder / "error")},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=prepare,
        )
    try:
        yield child
    finally:
        child.kill()
        child.wait()
