"""What the commands that use a trained run share."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from neurst_like.backends import registry
from neurst_like.cli import options
from neurst_like.config import files, trust
from neurst_like.console import Console
from neurst_like.errors import ConfigError, suggest
from neurst_like.launch import identity
from neurst_like.launch.hosts.rendezvous import keeping_members
from neurst_like.launch.job import Job
from neurst_like.launch.supervisor import launch
from neurst_like.remote.folder import local_path
from neurst_like.remote.mirror import fetched, is_url, published

SPLITS = ("train", "validation", "test")


def define(values: flags.FlagValues, weights: bool = True) -> None:
    flags.DEFINE_string("model_dir", None, "The run's folder or URL.", values)
    flags.DEFINE_multi_string("gin_file", [], "A gin file to use, not the run's config.gin", values)
    flags.DEFINE_multi_string("gin_param", [], "A binding that overrides the config", values)
    about = "Let the run import any module and load any Keras object. This runs its author's code."
    flags.DEFINE_bool("trust_run", False, about, values)
    if weights:
        about = "A .keras file or a checkpoint's folder. By default, the run's last weights."
        flags.DEFINE_string("weights", None, about, values)


def define_split(values: flags.FlagValues, default: str | None) -> None:
    flags.DEFINE_string("split", default, f"One of {', '.join(SPLITS)}.", values)


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise ConfigError(f"--split must be one of {', '.join(SPLITS)}.{suggest(split, SPLITS)}")


def inside(values: flags.FlagValues, name: str) -> str:
    """A path in the run's folder, which must be there."""
    if not values.model_dir:
        raise ConfigError("Name a trained run with --model_dir.")
    if not (is_url(values.model_dir) or local_path(values.model_dir).is_dir()):
        raise ConfigError(f"{values.model_dir} is not a folder. Name a run's model_dir.")
    if name and not (values.trust_run or is_url(values.model_dir)):
        trust.require_no_link_out(local_path(values.model_dir), name, "Name an --output.")
    return f"{values.model_dir.rstrip('/')}/{name}"


@contextlib.contextmanager
def output(values: flags.FlagValues, name: str) -> Iterator[Path]:
    """A temporary path, which the chief moves or uploads to `name` if the block succeeds."""
    if "backend" in values and not options.is_chief(values):
        yield Path(name)
    else:
        with keeping_members(), published(name) as path:
            yield path


def call(values: flags.FlagValues, function: str, newest: int | None = 1, **arguments: Any) -> Any:
    """Calls a function of `config.uses` on the run, and returns this host's first result."""
    inside(values, "")
    if "backend" in values:
        options.check_job(values)
    with contextlib.ExitStack() as stack:
        run = weights = stack.enter_context(fetched(values.model_dir, True, newest=newest))
        if "weights" in values and values.weights:
            weights = stack.enter_context(fetched(values.weights))
        if not (values.gin_file or (run / "config.gin").is_file()):
            raise ConfigError(f"{values.model_dir} is not a run: it has no config.gin.")
        if not weights.exists():
            raise ConfigError(f"There is nothing at {weights}.")
        gin_files = values.gin_file or [str(run / "config.gin")]
        config = files.read(gin_files, values.gin_param)
        console = stack.enter_context(contextlib.closing(Console()))
        trusted = values.trust_run or (
            _vetted(values.model_dir, run, gin_files, console) and weights.is_relative_to(run)
        )
        arguments |= {"files": gin_files, "params": values.gin_param, "trusted": trusted}
        arguments |= {"model_dir": str(run), "weights": str(weights)}
        target = f"neurst_like.config.uses:{function}"
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if "backend" in values:
            exact = config.value("Trainer.exact") is True
            facts = functools.partial(identity.of_config, gin_files, values.gin_param)
            job = options.job(values, target, logs, exact, arguments=arguments, identity=facts)
        else:
            job = Job(registry.REFERENCE, 1, target, logs, arguments)
        results = launch(job, console)
        return results[0] if results else None  # A parameter server's host has no worker.


def _vetted(model_dir: str, run: Path, gin_files: list[str], console: Console) -> bool:
    """Refuses a run that would bring in code, and returns whether it is known as the user's own."""
    root = run.resolve()
    in_run = [name for name in gin_files if Path(name).parent.resolve().is_relative_to(root)]
    config = files.read(in_run)
    imported = trust.require_no_code(model_dir, run, config)
    if trust.is_own(model_dir, config):
        return True
    trust.require_no_link_out(run, "assets", f"Put the file itself there. {trust.ADVICE}")
    if imported:
        console.notice(f"Importing your {', '.join(map(str, imported))}, as the run asks.")
    return False
