"""`install`: builds a native engine, and checks it."""

import functools
from pathlib import Path

from absl import flags

from neurst_like.backends import builds, registry
from neurst_like.errors import ConfigError
from neurst_like.launch.probe import probe

ARGUMENTS = f"{'|'.join(builds.ENGINES)} ..."


def define(values: flags.FlagValues) -> None:
    for option, text in builds.OPTIONS.items():
        kept = f"A later install keeps it, unless it is given --no{option}."
        flags.DEFINE_bool(option, None, f"{text} {kept}", values)
    flags.DEFINE_string(
        "wheel_dir",
        None,
        "Install nothing, and write wheels here, for an image or a machine without a network.",
        values,
    )


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise ConfigError(f"Name an engine to install: {' or '.join(builds.ENGINES)}.")
    options = {name: bool(values[name].value) for name in builds.OPTIONS if values[name].present}
    builds.require_options(arguments, options)
    say = functools.partial(print, flush=True)
    for engine in arguments:
        if engine in registry.names() and engine not in builds.ENGINES:
            say(f"{engine} needs no build.")
        elif values.wheel_dir is not None:
            builds.write_wheels(engine, options, Path(values.wheel_dir), say)
        else:
            builds.install(engine, options, check=functools.partial(_check, engine), say=say)
    return 0


def _check(engine: str) -> None:
    probe(engine)
