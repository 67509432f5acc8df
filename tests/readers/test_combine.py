from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from readers.samples import everything, flat, write

from neurst_like.data.arrays import ArraySource
from neurst_like.errors import ConfigError
from neurst_like.readers import hold_out, mix, read_images, read_text
from neurst_like.readers.indexed import derived


def test_a_split_is_a_seeded_partition():
    source = ArraySource(np.arange(10))
    train, validation = hold_out(source, 0.3, seed=0)
    assert everything(validation).tolist() == [2, 4, 8]
    assert everything(train).tolist() == [0, 1, 3, 5, 6, 7, 9]
    assert hold_out(source, 0.3, seed=1)[0].fingerprint() != train.fingerprint()
    assert set(everything(hold_out(validation, 0.5)[0])) < {2, 4, 8}


@pytest.mark.parametrize("fraction", [0, 0.01, 1, 20, float("nan")])
def test_a_split_with_an_empty_side_is_refused(fraction):
    with pytest.raises(ConfigError, match="leaves one side empty"):
        hold_out(ArraySource(np.arange(10)), fraction)


def test_a_mixture_follows_its_weights_and_drops_nothing():
    small, large = ArraySource(np.array([-1, -2])), ArraySource(np.arange(30))
    values = everything(mix([small, large], [1, 3]))
    assert sorted(values) == [-2] * 5 + [-1] * 5 + list(range(30))
    assert mix([small, large]).read(np.array([5, 1, 2])).tolist() == [3, -2, 0]


LARGE, SMALL = ArraySource(np.arange(100)), ArraySource(np.arange(100, 120))
REPEATING = {
    "weights": lambda: mix([LARGE, SMALL], [1, 1]),
    "one source twice": lambda: mix([SMALL, LARGE, SMALL]),
    "a source and its part": lambda: mix([LARGE, hold_out(LARGE, 0.5)[1]]),
    "nested": lambda: mix([mix([LARGE, SMALL], [1, 1]), SMALL], [1, 3]),
    "derived": lambda: derived(both := mix([LARGE, SMALL], [1, 1]), both.read, "other"),
}


@pytest.mark.parametrize("kind", REPEATING)
def test_the_copies_of_an_example_are_held_out_together(kind):
    whole = REPEATING[kind]()
    train, held = map(everything, hold_out(whole, 0.2))
    assert not {*train} & {*held}
    assert sorted([*train, *held]) == sorted(everything(whole))
    assert len({*held}) == len({*everything(whole)}) // 5


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (np.zeros((2, 3)), None, "same columns, shapes"),
        (np.zeros(2), [1], "a positive one for each"),
        (np.zeros(2), [1, 0], "a positive one for each"),
        (np.zeros(2), [1, 1e9], "closer together"),
    ],
)
def test_a_bad_mixture_is_refused(other, weights, message):
    with pytest.raises(ConfigError, match=message):
        mix([ArraySource(np.zeros(2)), ArraySource(other)], weights)


def test_images_keep_their_classes_when_split_or_mixed(tmp_path):
    for name in ("a", "b"):
        write(tmp_path / name / "1.png", flat(0))
    parts = hold_out(read_images(tmp_path), 0.5)
    assert [part.names.tolist() for part in parts] == [["a/1.png"], ["b/1.png"]]
    assert mix(parts).classes == ("a", "b")


def test_threads_can_read_at_once(tmp_path):
    source = read_text(write(tmp_path / "a", "".join(f"{n}\n" for n in range(500))))
    batches = np.random.default_rng(0).integers(0, 500, (20, 50))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(np.array(list(pool.map(source.read, batches)), int), batches)
