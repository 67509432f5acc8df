"""Runs that commit 26c26df trained, beside the predictions that it wrote for `new/`.

Their data is that of `support.task_data`, but for the images, which are arrays from -1 to 1.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from support.pictures import picture
from support.shipping import assert_same_outputs, columns_in, exported, predicted


def raw_input(name):
    (path,) = Path("new", name).iterdir()
    if path.suffix == ".npz":
        images = np.rint((np.load(path)["images"].astype(np.float32) + 1) * 127.5)
        return [picture("PNG", pixels=pixels) for pixels in images]
    return path.read_bytes().splitlines() if path.suffix == ".txt" else [path.read_bytes()]


@pytest.mark.parametrize(
    "name",
    [
        "fashion_mnist",
        *(
            pytest.param(n, marks=pytest.mark.cluster)
            for n in ("translation", "masked_lm", "speech")
        ),
    ],
)
def test_an_earlier_run_predicts_as_it_did_and_exports(name, cli, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("released_runs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    run, before = Path("runs", name), columns_in(Path(f"{name}.jsonl"))
    now = predicted(cli, run, f"--input=new/{name}")
    assert_same_outputs({column: now[column] for column in before}, before)
    export = exported(cli, run)
    assert_same_outputs(export.serve(tf.constant(raw_input(name))), now)
