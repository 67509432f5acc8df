"""Trains, predicts and exports as a user does: in the current folder, with no --model_dir."""

import json
import textwrap
from pathlib import Path

import numpy as np
import tensorflow as tf

PLACES = {"file", "row"}


def succeeds(cli, *arguments):
    done = cli(*arguments)
    assert done.status == 0, done.err
    return done


def trained(cli, name, *bindings):
    """The folder of a new run of configs/<name>.gin."""
    before = set(Path().glob("runs/*"))
    flags = [f"--gin_param={binding}" for binding in bindings]
    succeeds(cli, "train", f"--gin_file=configs/{name}.gin", "--backend=single", *flags)
    (run,) = set(Path().glob("runs/*")) - before
    return run


def predicted(cli, run, what):
    """`predict`'s columns. `what` is --input or --split."""
    succeeds(cli, "predict", f"--model_dir={run}", what, "--output=out.jsonl")
    return columns_in(Path("out.jsonl"))


def columns_in(path):
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    return {name: [row[name] for row in rows] for name in rows[0]}


def exported(cli, run):
    """The export, loaded by the very lines that `export` prints."""
    advice = succeeds(cli, "export", f"--model_dir={run}").out.partition("takes:\n")[2]
    exec(textwrap.dedent(advice), names := {})
    return names["model"]


def assert_same_outputs(outputs, columns):
    """`outputs` are an export's tensors, or more columns."""
    outputs = outputs if isinstance(outputs, dict) else {"prediction": outputs}
    assert set(outputs) - PLACES == set(columns) - PLACES
    for name in set(outputs) - PLACES:
        values = tf.convert_to_tensor(outputs[name])
        if values.dtype == tf.string:
            assert np.vectorize(bytes.decode, [object])(values.numpy()).tolist() == columns[name]
        else:
            found, wanted = (np.array(side, float) for side in (values, columns[name]))
            assert not np.isnan(found).any()
            found[np.isinf(found)] = np.nan  # JSON has only null for it.
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, err_msg=name)
