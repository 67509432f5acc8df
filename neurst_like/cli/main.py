"""Finds the command, parses its flags, and turns its errors into a message and an exit status."""

import importlib
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from neurst_like.cli import launchers
from neurst_like.cluster.launchers import tf_config
from neurst_like.console import outliving_readers, show
from neurst_like.errors import EXIT_BAD_INPUT, EXIT_FAILED, ConfigError, TrainingError, suggest
from neurst_like.launch.job import ERROR_FILE

COMMANDS = {
    "train": "Train the task that a gin file describes (also: python -m trainer).",
    "evaluate": "Score a trained run on a split of its data.",
    "predict": "Write a trained run's predictions for every input, in order.",
    "export": "Write a SavedModel that takes raw input, or a model for transformers or PEFT.",
    "average": "Average a run's checkpoints into one model.",
    "report": "Draw the curves of one run or several on a page.",
    "run": "Run a Keras or Horovod script on a backend.",
    "parity": "Check a task or a script against Keras, on each backend and over a resume.",
    "tune": "Time a task on each installed backend, and print the fastest settings.",
    "list": "Show the bundled configs, and gin's names with their parameters.",
    "install": "Build a native engine into this environment.",
    "doctor": "Say what is installed, what works, and how to fix the rest.",
}
_HELP = ("-h", "--help", "--helpfull", "--helpshort")


def main(argv: Sequence[str]) -> int:
    """Runs the command that `argv` begins with, and returns the exit status.

    A command is the module of its name in cli/commands/: `train` goes on at `run` in train.py.
    Each has `define(flags)` and `run(flags, arguments) -> exit status`.
    """
    error_file = os.environ.pop(ERROR_FILE, None)  # A command that a script runs must not see it.
    with outliving_readers():
        try:
            return _dispatch(argv)
        except TrainingError as error:
            status, message = tf_config.exit_status(os.environ, error.exit_status), str(error)
            prefix = "error: " if status in (EXIT_FAILED, EXIT_BAD_INPUT) else ""
        except KeyboardInterrupt:
            status, message, prefix = EXIT_FAILED, "Interrupted.", ""
        if error_file:
            Path(error_file).write_bytes(os.fsencode(message))
        else:
            show(prefix + message, sys.stderr)
        return status


def _dispatch(argv: Sequence[str]) -> int:
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    usage = f"usage: python -m neurst_like COMMAND [flags]\n\n{listing}"
    if not argv:
        raise ConfigError(f"Name a command.\n{usage}")
    name, *rest = argv
    if name in _HELP:
        print(usage)
        return 0
    if name not in COMMANDS:
        raise ConfigError(f"There is no command '{name}'.{suggest(name, COMMANDS)}\n{usage}")
    # Only the command that was asked for is imported, for a quick start.
    command = importlib.import_module(f"neurst_like.cli.commands.{name}")
    values = flags.FlagValues()
    command.define(values)
    if name in launchers.COMMANDS:
        launchers.define(values)
    takes_arguments = getattr(command, "ARGUMENTS", "")
    # After a script's name, flags are the script's own.
    values.set_gnu_getopt(not getattr(command, "PASSES_FLAGS_ON", False))
    flags.DEFINE_bool("help", False, "Show this text.", values, short_name="h")
    try:
        arguments = values([name, *("--help" if w in _HELP[2:] else w for w in rest)])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggest(f"--{error.flagname}", [f"--{flag}" for flag in values])
        raise ConfigError(f"There is no flag --{error.flagname}.{hint or ' See --help.'}") from None
    except flags.Error as error:
        raise ConfigError(str(error)) from None
    for flag in values:  # NaN passes absl's bounds, and not every flag has an upper one.
        if isinstance(value := values[flag].value, float) and not math.isfinite(value):
            raise ConfigError(f"--{flag} must be a finite number, not {value}.")
    if values.help:
        print(f"usage: python -m neurst_like {name} [flags] {takes_arguments}".rstrip())
        print(f"\n{COMMANDS[name]}\n")
        print("\n".join(_described(values[flag]) for flag in values if len(flag) > 1))
        return 0
    if arguments and not takes_arguments:
        from neurst_like.config.files import without_secrets  # Gin would slow down `--help`.

        raise ConfigError(
            f"'{without_secrets(arguments[0])}' is not a flag. Flags have the form --name=value, "
            "in quotes if the value has spaces."
        )
    if name in launchers.COMMANDS and launchers.chosen(values):
        return launchers.run(name, values, arguments)
    return command.run(values, arguments)


def _described(flag: flags.Flag) -> str:
    default = "" if flag.default in (None, [], False) else f" Default: {flag.default}."
    text = flag.help.replace(";\n    repeat", ". Repeat").rstrip(".")
    return f"  --{flag.name}\n{flags.text_wrap(f'{text}.{default}', 100, '      ')}"
