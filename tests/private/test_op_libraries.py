import concurrent.futures

import pytest
import tensorflow as tf

from neurst_like import private


def test_a_library_is_not_loaded_while_another_thread_runs_an_op(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:

        def op():
            load = thread.submit(tf.load_op_library, str(tmp_path / "missing.so"))
            return load, concurrent.futures.wait([load], timeout=0.3).done

        load, done_meanwhile = private.safe_from_any_thread(op)()
        assert not done_meanwhile
        with pytest.raises(tf.errors.NotFoundError):
            load.result(timeout=30)
