"""Shows a run to a person: one progress bar on a terminal, and plain lines anywhere else."""

import collections
import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import tqdm

from neurst_like.api.observer import Observer
from neurst_like.redaction import redact

_BAR = "step {n_fmt}/{total_fmt} |{bar}| {desc}"
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # From a pipe, a socket, a terminal.


class Console(Observer):
    """`model_dir` is the name by which the user knows the run's folder, such as a URL."""

    def __init__(self, model_dir: str | None = None) -> None:
        self._model_dir = model_dir
        self._bar: Any = None
        self._last_step = 0
        self._began = time.monotonic()
        self._first_progress: tuple[int, float] | None = None  # A step, and its time.

    def emit(self, event: str, **fields: Any) -> None:
        getattr(self, f"_{event}")(**fields)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _notice(self, message: str) -> None:
        show(message, sys.stdout)

    def _warning(self, message: str) -> None:
        show(f"warning: {message}", sys.stderr)

    def _output(self, stream: str, text: str) -> None:
        """What a script's chief writes is shown as it is written, so that progress bars move."""
        print(redact(text), end="", file=getattr(sys, stream), flush=True)

    def _start(self, step: int, last_step: int, devices: Sequence[str] = (), **_: Any) -> None:
        self.close()
        self._last_step, self._first_progress = last_step, None
        if devices:
            self._notice(f"Devices: {_grouped(devices)}.")

    def _progress(self, step: int, loss: float, examples_per_second: float) -> None:
        # The time left is reckoned from here, so that compiling doesn't count towards it.
        self._first_progress = self._first_progress or (step, time.monotonic())
        if not _on_terminal():
            return
        text = f"loss {loss:.4g}, {examples_per_second:,.0f} examples/s; {self._times(step)}"
        if self._bar is None:
            self._bar = tqdm.tqdm(
                desc=text,
                total=self._last_step,
                initial=step,
                file=sys.stdout,
                bar_format=_BAR,
                dynamic_ncols=True,
                leave=False,
                miniters=1,
            )
        self._bar.set_description_str(text, refresh=False)
        self._bar.update(step - self._bar.n)

    def _record(self, values: dict[str, Any]) -> None:
        step = values["step"]
        shown = {k: v for k, v in values.items() if k not in ("step", "elapsed_seconds")}
        if _on_terminal():
            shown = {name: value for name, value in shown.items() if name.startswith("val_")}
        if shown:
            self._notice(f"step {step}/{self._last_step}: {listed(shown)}; {self._times(step)}")

    def _times(self, step: int) -> str:
        """Such as "02:10 spent, 1:14:05 left"."""
        now, shown = time.monotonic(), tqdm.tqdm.format_interval
        first_step, then = self._first_progress or (step, now)
        left = "?"
        if step > first_step:
            left = shown((self._last_step - step) * (now - then) / (step - first_step))
        return f"{shown(now - self._began)} spent, {left} left"

    def _finish(self, result: dict[str, Any], model_dir: str | None) -> None:
        self.close()
        rows = {
            "backend": f"{result['backend']}, {result['replicas']} replica(s)",
            "speed": f"{result['examples_per_second']:,.0f} examples/s",
            "a step": _step_time(result["timing"]),
            "validation": listed(result["metrics"]),
            "weights": f"sha256 {result['weights_sha256']}",
            "files": self._model_dir or model_dir,
        }
        lines = [f"  {name:<11}{text}" for name, text in rows.items() if text]
        self._notice("\n".join([f"Finished at step {result['step']}.", *lines]))


def show(text: str, stream: TextIO | None) -> None:
    """Prints a line above any progress bar, or drops it if nobody reads `stream` any more."""
    if stream is not None:
        with _dropped_if_unread(stream):
            tqdm.tqdm.write(redact(text), stream)
            stream.flush()


@contextlib.contextmanager
def outliving_readers() -> Iterator[None]:
    """During the block, no write to stdout or stderr fails because its reader has gone.

    Ctrl-C on `trainer | tee log` ends `tee` first, and the job has yet to save.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed at the start. A socket must not get its number.
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    out, err = _Droppable(sys.stdout), _Droppable(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


class _Droppable:
    """A stream whose output has no secrets, and is dropped once nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _dropped_if_unread(self._stream):
            self._stream.write(redact(text))
        return len(text)

    def flush(self) -> None:
        with _dropped_if_unread(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _dropped_if_unread(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _READER_GONE:
            raise
        # Or else Python's own flush at exit would fail too, and change the exit status to 120.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def shows_bars() -> bool:
    """Whether stdout can redraw a line: a terminal can, and so can a notebook's cell."""
    return _on_terminal() or type(sys.stdout).__module__.startswith("ipykernel.")


def _on_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


def _grouped(devices: Sequence[str]) -> str:
    """Such as "4 x CPU", or "GPU:0, GPU:1 (NVIDIA H100)"."""
    by_model = collections.defaultdict(list)
    for device, count in collections.Counter(devices).items():
        name, _, model = device.partition(" ")
        by_model[model].append(name if count == 1 else f"{count} x {name}")
    return "; ".join(f"{', '.join(names)} {model}".strip() for model, names in by_model.items())


def _step_time(timing: dict[str, Any]) -> str:
    if not timing:
        return ""
    text = ", ".join(f"{name} {value:.3g} ms" for name, value in timing["milliseconds"].items())
    return text if timing["straggler"] is None else f"{text}; rank {timing['straggler']} lags"


def listed(values: dict[str, Any]) -> str:
    """Names and numbers on one line. Arrays are left to the files."""
    return ", ".join(
        f"{name} {value:,.0f}" if abs(value) >= 1000 and abs(value) < 1e9 else f"{name} {value:.4g}"
        for name, value in values.items()
        if isinstance(value, int | float)
    )


def table(rows: list[list[str]]) -> str:
    """Rows of cells in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
