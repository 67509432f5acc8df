"""Runs an install's commands, with their output in a file and their progress on the screen."""

import dataclasses
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from neurst_like.errors import TrainingError

_PROGRESS_SECONDS = 30
_CMAKE_PERCENT = re.compile(r"^\[ *(\d+)%\]", re.MULTILINE)
_ERROR_LINE = re.compile(r"\berror\b", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Log:
    path: Path
    say: Callable[[str], None]

    def run(
        self,
        doing: str,
        command: Sequence[str | Path],
        *,
        cwd: Path,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Runs `command`. `doing`, such as "Compiling horovod", names it to the user."""
        self.say(f"{doing} ...")
        with self.path.open("a", encoding="utf-8") as stream:
            print(f"\n$ {shlex.join(map(str, command))}", file=stream, flush=True)
            start = stream.tell()
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                pass_fds=pass_fds,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
            )
        try:
            self._wait(process, doing, start)
        finally:
            process.terminate()  # Does nothing unless we were interrupted.
            process.wait()
        if process.returncode:
            lines = self._read(start).strip().splitlines()
            # A parallel build goes on after its first error, so the last lines seldom show it.
            shown = [line for line in lines if _ERROR_LINE.search(line)][:5] or lines[-5:]
            excerpt = "".join(f"\n  {line.strip()[:300]}" for line in shown)
            raise TrainingError(f"{doing} failed with status {process.returncode}.{excerpt}")

    def _wait(self, process: subprocess.Popen[bytes], doing: str, start: int) -> None:
        began = time.monotonic()
        while process.returncode is None:
            try:
                process.wait(_PROGRESS_SECONDS)
            except subprocess.TimeoutExpired:
                percents = _CMAKE_PERCENT.findall(self._read(start))
                done = f", {percents[-1]}%" if percents else ""
                self.say(f"{doing} ... {time.monotonic() - began:.0f} s{done}")

    def _read(self, start: int) -> str:
        return self.path.read_bytes()[start:].decode(errors="replace")
