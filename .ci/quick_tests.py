"""A pytest plugin for a second Python and Keras: it keeps the quick tests that either may break.

Those of a whole command or of each backend are left out, since `parity` runs there instead.
"""

import zlib

# These rest on Keras's private names, so all their tests run. Of the others, a fixed third does.
_IN_FULL = ("tests/private/", "tests/compat/", "tests/step/")
# What needs KerasHub, and the costly tests that hardly touch Keras or only combine what others do.
_LEFT_OUT = (
    "tests/tasks",
    "tests/gpu",
    "tests/step/test_combinations.py",
    "tests/step/test_compression.py",
    "tests/step/test_exact.py",
    "tests/step/test_overlap.py",
    "tests/step/test_properties.py",
    "tests/step/test_recompute.py",
    "tests/step/test_step.py",
    "tests/backends/builds",
    "tests/data/test_service.py",
    "tests/launch/pools",
    "tests/readers/audio",
    "tests/readers/images",
    "tests/readers/tables",
    "tests/remote",
    "tests/tracking",
)


def pytest_ignore_collect(collection_path):
    return any(map(collection_path.match, _LEFT_OUT)) or None


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if {"backend", "cli"} & set(item.fixturenames) or item.get_closest_marker("pretrained"):
            return True
        return not item.nodeid.startswith(_IN_FULL) and zlib.crc32(item.nodeid.encode()) % 3

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]
