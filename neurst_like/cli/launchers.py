"""`--launcher`, which has Ray or Spark start a command's processes."""

from pathlib import Path

from absl import flags

from neurst_like.errors import ConfigError

COMMANDS = ("train", "run")

_FOR_THE_DRIVER = (
    "launcher",
    "min_replicas",
    "backend",
    "threads_per_op",
    "max_restarts",
    "join_timeout",
)
_REWRITTEN_FOR_HOSTS = ("replicas", "gin_file", "gin_param", "model_dir")
_BY_HAND = ("coordinator", "host_index", "hosts")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "launcher",
        None,
        "ray or spark: run on that cluster, or on a local one if there is none.",
        values,
    )
    flags.DEFINE_integer(
        "min_replicas",
        None,
        "Go on with as few as this when hosts or workers are lost, and grow back to --replicas.",
        lower_bound=1,
        flag_values=values,
    )


def chosen(values: flags.FlagValues) -> bool:
    return values.launcher is not None


def run(name: str, values: flags.FlagValues, arguments: list[str]) -> int:
    # Not at the top: every command imports this module, and `--help` must be quick.
    from neurst_like.cli import options
    from neurst_like.cli.commands import train
    from neurst_like.launch.pools import commands
    from neurst_like.launch.pools.work import Request

    given = {flag.name: flag for flag in (values[key] for key in values) if flag.present}
    if clash := [flag for flag in _BY_HAND if flag in given]:
        raise ConfigError(f"--{clash[0]} is for a cluster started by hand. Drop it or --launcher.")
    taken = (*_FOR_THE_DRIVER, *_REWRITTEN_FOR_HOSTS)
    request = Request(
        replicas=1 if values.replicas is None else values.replicas,
        other_flags=[flag.serialize() for key, flag in given.items() if key not in taken],
        **{key: getattr(values, key) for key in _FOR_THE_DRIVER},
    )
    if name == "train":
        options.read_config(values)  # Refuses a bad config before a folder is made.
        model_dir = values.model_dir or str(train.new_folder(Path(values.gin_file[0]).stem))
        commands.train(request, values.gin_file, values.gin_param, model_dir, not values.model_dir)
    elif arguments:
        commands.run_script(request, arguments[0], arguments[1:])
    else:
        raise ConfigError("Name a script: python -m neurst_like run [flags] script.py.")
    return 0
