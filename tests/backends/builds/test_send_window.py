"""The rule by which a BytePS worker paces its pieces, on a simulated link and clock."""

import subprocess
from pathlib import Path

import pytest

from neurst_like.backends.builds.recipe import NATIVE

PIECES = 128
SLOW, FAST = 10_000, 50  # Microseconds for a piece. The first is 128 KiB at 100 Mbit/s.


@pytest.fixture(scope="module")
def last_sum(tmp_path_factory):
    program = tmp_path_factory.mktemp("window") / "send_window"
    source = Path(__file__).with_name("send_window.cc")
    subprocess.run(["g++", "-std=c++14", f"-I{NATIVE}", source, "-o", program], check=True)

    def run(*microseconds):
        return map(int, subprocess.check_output([program, *map(str, microseconds)]).split())

    return run


@pytest.mark.parametrize("late", [0, 200_000])
@pytest.mark.parametrize("trip", [100, 2000, 80_000])
@pytest.mark.parametrize("piece", [FAST, 500, SLOW])
def test_the_window_grows_until_any_link_is_busy(last_sum, piece, trip, late):
    _, taken = last_sum(trip, late, *[piece] * 30)
    assert taken <= 1.02 * (PIECES * piece + trip)


@pytest.mark.parametrize("before", [SLOW, FAST])
def test_few_pieces_queue_on_a_slow_link(last_sum, before):
    window, _ = last_sum(100, 0, *[before] * 3, *[SLOW] * 3)
    assert window <= 7  # A round trip of two pieces, 40 ms of queue, and rounding up.
