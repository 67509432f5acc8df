"""How long a save holds training up, beside the time of one copy of the state."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.cases import GIN_FILE, REPLICAS, bindings
from neurst_like.api.observer import Observer
from neurst_like.launch.job import Job
from neurst_like.launch.supervisor import launch


def measure(case: str, saves: int = 15) -> dict[str, float]:
    params = [*bindings(case, steps=2 * saves), "Trainer.checkpoint_steps=2"]
    params += ["Trainer.jit_compile=False", "Trainer.keep_checkpoints=1"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"params": params, "model_dir": folder}
        job = Job("horovod", REPLICAS, f"{__name__}:in_worker", Path(folder), arguments)
        return launch(job, Observer())[0]


def in_worker(backend: Any, observer: Observer, params: list[str], model_dir: str) -> Any:
    from neurst_like.checkpoints.manager import CheckpointManager
    from neurst_like.config import targets

    pauses, copies = [], []
    save = CheckpointManager.save

    def timed_save(manager: CheckpointManager, *arguments: Any) -> None:
        backend.barrier()  # Both ranks start together, or the pause would include their gap.
        started = time.perf_counter()
        save(manager, *arguments)
        pauses.append(time.perf_counter() - started)
        manager.wait()
        started = time.perf_counter()
        held = [variable.numpy() for variable in manager.variables.named.values()]
        copies.append(time.perf_counter() - started)
        del held

    CheckpointManager.save = timed_save  # type: ignore[method-assign,assignment]
    targets.train(backend, observer, [GIN_FILE], params, model_dir)
    return {
        "pause_ms": 1000 * statistics.median(pauses[1:]),
        "copy_ms": 1000 * statistics.median(copies[1:]),
    }
