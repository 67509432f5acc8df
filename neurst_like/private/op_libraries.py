"""Keeps a thread's op from running while TensorFlow loads a library of ops.

That can crash the process with SIGSEGV, and `import tensorflow_text` loads some twenty libraries.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tensorflow.python.client import pywrap_tf_session

T = TypeVar("T")


def safe_from_any_thread(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, which runs an op. It waits for any load, and a load waits for it."""
    return functools.partial(_holding, _loading_lock(), function)


@functools.cache
def _loading_lock() -> threading.Lock:
    lock = threading.Lock()
    load = pywrap_tf_session.TF_LoadLibrary
    pywrap_tf_session.TF_LoadLibrary = functools.partial(_holding, lock, load)
    # A child, such as a data loader's worker, must not inherit it from a thread that it lacks.
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def _holding(lock: threading.Lock, function: Callable[..., T], *arguments: Any) -> T:
    with lock:
        return function(*arguments)
