"""`init`."""

from typing import Any

from neurst_like import private
from neurst_like.backends import registry
from neurst_like.errors import ConfigError
from neurst_like.hvd import absent, batch_norm, keras2, session


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job that `python -m neurst_like run` started, or else is a job of one process."""
    if comm is not None or process_sets:
        absent.require_all_ranks(None)
    backend = registry.get_backend()
    if backend.size != backend.topology.processes:
        others = [name for name in registry.names() if registry.describe(name).multi_process]
        raise ConfigError(
            f"A Horovod script needs a process for each replica, and {backend.name} has one for "
            f"all. Use --backend with one of {', '.join(others)}."
        )
    private.note_growth_on_hidden_gpus()
    if backend.size > 1:
        private.turn_off_auto_xla()
    keras2.restore_spellings()
    batch_norm.synchronize()
    session.begin(backend)
