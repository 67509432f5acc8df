import os
import sys

import pytest

from neurst_like.console import Console


def test_a_terminal_gets_one_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    console = Console()
    console.emit("start", step=0, last_step=50)
    console.emit("progress", step=10, loss=0.25, examples_per_second=1234.0)
    console.emit("record", values={"step": 10, "loss": 0.25})
    shown = capsys.readouterr().out
    assert "\n" not in shown
    assert all(part in shown for part in ("step 10/50", "loss 0.25", "1,234 examples/s", "left"))


@pytest.mark.parametrize(
    ("devices", "line"),
    [
        (["CPU"], "CPU"),
        (["CPU"] * 4, "4 x CPU"),
        (["GPU:0 (NVIDIA H100)", "GPU:1 (NVIDIA H100)"], "GPU:0, GPU:1 (NVIDIA H100)"),
        (["GPU:0 (Tesla T4)", "CPU", "GPU:0 (Tesla T4)"], "2 x GPU:0 (Tesla T4); CPU"),
    ],
)
def test_the_devices_are_shown_in_one_line(capsys, devices, line):
    Console().emit("start", step=0, last_step=50, devices=devices)
    assert capsys.readouterr().out == f"Devices: {line}.\n"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_library_users_closed_pipe_is_written_to_no_more(monkeypatch, stream):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, stream, pipe)
        Console().notice("lost")
        Console().warn("lost")
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_a_full_disk_is_still_an_error(monkeypatch):
    with pytest.raises(OSError, match="No space"), open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        Console().notice("wanted")


def test_a_line_shows_the_time_spent_and_left(capsys, monkeypatch):
    now = 100
    monkeypatch.setattr("neurst_like.console.time.monotonic", lambda: now)
    console = Console()
    console.emit("start", step=0, last_step=1000)
    now += 60  # Compiling.
    console.emit("progress", step=1, loss=0.5, examples_per_second=1.0)
    now += 18
    console.emit("record", values={"step": 10, "loss": 0.25, "elapsed_seconds": 77.0})
    assert capsys.readouterr().out == "step 10/1000: loss 0.25; 01:18 spent, 33:00 left\n"
