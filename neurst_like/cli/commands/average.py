"""`average`: the mean of a run's checkpoints, as one model."""

import sys

from absl import flags

from neurst_like.cli import runs
from neurst_like.console import show
from neurst_like.errors import ConfigError


def define(values: flags.FlagValues) -> None:
    runs.define(values, weights=False)
    flags.DEFINE_integer("count", 5, "How many checkpoints.", 1, 100_000, values)
    flags.DEFINE_bool("best", False, "Take those in best/, not the newest.", values)
    about = "A .keras file or URL. By default, average.keras in the run's folder."
    flags.DEFINE_string("output", None, about, values)


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    output = values.output or runs.inside(values, "average.keras")
    if not output.endswith(".keras"):
        raise ConfigError(f"--output={output} must end in .keras.")
    with runs.output(values, output) as path:
        chosen = {"count": values.count, "best": values.best}
        steps = runs.call(values, "average", newest=values.count, output=str(path), **chosen)
    show(f"Wrote the mean of steps {', '.join(map(str, steps))} to {output}.", sys.stdout)
    return 0
