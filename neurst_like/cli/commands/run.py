"""`run`: launches a user's script on every rank."""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

from absl import flags

from neurst_like.cli import options
from neurst_like.console import Console
from neurst_like.errors import ConfigError, Crash
from neurst_like.launch import identity
from neurst_like.launch.supervisor import launch

ARGUMENTS = "{SCRIPT | -m MODULE} [its own arguments]"
PASSES_FLAGS_ON = True


def define(values: flags.FlagValues) -> None:
    options.define_job(values)
    flags.DEFINE_string(
        "log_dir",
        None,
        "A folder for each rank's output. By default a temporary one, kept only after a crash.",
        values,
    )
    flags.DEFINE_bool(
        "module", False, "Or -m: run a module by its name, as python does.", values, short_name="m"
    )


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise ConfigError("Name a script: python -m neurst_like run [flags] script.py.")
    path, *own = arguments
    if not (values.module or Path(path).is_file()):
        raise ConfigError(f"There is no script at '{path}'. Flags have the form --name=value.")
    options.check_job(values)
    with contextlib.ExitStack() as stack:
        commits = stack.enter_context(tempfile.TemporaryDirectory(prefix="neurst-like-commits-"))
        log_dir = Path(values.log_dir or tempfile.mkdtemp(prefix="neurst-like-logs-"))
        logs = stack.enter_context(contextlib.ExitStack())
        if not values.log_dir:
            logs.callback(shutil.rmtree, log_dir, ignore_errors=True)
        given = {
            "path": path,
            "is_module": values.module,
            "arguments": own,
            "terminal": sys.stdout.isatty(),
            "commits": commits if values.max_restarts or values.min_replicas else None,
        }
        target = "neurst_like.compat.script:run"
        fast = not values.module and _makes_a_strategy(Path(path))
        facts = functools.partial(identity.of_script, path, values.module, own)
        job = options.job(
            values, target, log_dir, False, arguments=given, fast_kernels=fast, identity=facts
        )
        try:
            launch(job, stack.enter_context(contextlib.closing(Console())))
        except Crash as crash:
            if not options.is_chief(values):  # The chief's host has every rank's log.
                raise
            logs.pop_all()
            raise Crash(f"{crash}\n\nEach rank's output is in {log_dir}.") from None
    return 0


def _makes_a_strategy(script: Path) -> bool:
    """Such a script's `fit` is `Trainer`'s step, and gets `Trainer`'s CPU kernels too.

    They must be chosen before TensorFlow is imported, when there is only the text to go by.
    """
    return os.access(script, os.R_OK) and b"MirroredStrategy(" in script.read_bytes()
