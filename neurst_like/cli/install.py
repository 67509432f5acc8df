"""`install`."""

import functools

from absl import flags

from neurst_like.backends import builds, registry
from neurst_like.errors import ConfigError
from neurst_like.launch.probe import probe

ARGUMENTS = f"{'|'.join(builds.ENGINES)} ..."


def define(values: flags.FlagValues) -> None:
    """It has no flags."""


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments:
        raise ConfigError(f"Name an engine to install: {' or '.join(builds.ENGINES)}.")
    say = functools.partial(print, flush=True)
    for engine in arguments:
        if engine in registry.names() and engine not in builds.ENGINES:
            say(f"{engine} needs no build.")
        else:
            builds.install(engine, check=functools.partial(probe, engine), say=say)
    return 0
