import json
import shutil
import struct

import pytest

from support.commands import ROOT, metrics, train


def payloads(content):
    """The file is a LevelDB log: after a header, records in pieces that fill blocks of 32 KiB."""
    at, payload = 7, b""
    while at < len(content):
        if (room := -at % 32768) < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", content, at)
        payload, at = payload + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or its last piece.
            yield payload
            payload = b""


def logged(file):
    """The rows of an offline run's history."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = map(Record.FromString, payloads(file.read_bytes()))
    return [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]


@pytest.mark.cluster
def test_the_example_logs_each_validation_once(cli, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/wandb_logger.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    bindings = "import wandb_logger", "Trainer.callbacks = [@wandb_logger()]"
    done = cli(*train("run", *bindings, "Trainer.eval_steps = 8", backend="horovod", replicas=2))
    assert done.status == 0, done.err
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    expected = [line["val_loss"] for line in metrics("run") if "val_loss" in line]
    assert len(expected) == 2
    assert [row["epoch/val_loss"] for row in logged(file)] == pytest.approx(expected)
