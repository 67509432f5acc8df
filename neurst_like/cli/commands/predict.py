"""`predict`: writes a trained run's predictions."""

import sys

from absl import flags

from neurst_like.cli import options, runs
from neurst_like.console import show
from neurst_like.errors import ConfigError
from neurst_like.reports import predictions


def define(values: flags.FlagValues) -> None:
    runs.define(values)
    flags.DEFINE_string("input", None, "Examples to predict for, which need no labels.", values)
    runs.define_split(values, None)
    kinds = ", ".join(predictions.SUFFIXES)
    flags.DEFINE_string("output", "predictions.csv", f"A file or URL: {kinds}.", values)
    options.define_job(values)


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    if (values.input is None) == (values.split is None):
        raise ConfigError("Give one of --input, for new examples, and --split, for the run's own.")
    if values.split is not None:
        runs.check_split(values.split)
    if values.input == values.output:
        raise ConfigError(f"--output would overwrite the input, {values.input}. Name another file.")
    predictions.check_name(values.output)
    with runs.output(values, values.output) as path:
        count = runs.call(
            values, "predict", split=values.split, path=values.input, output=str(path)
        )
    if options.is_chief(values):
        show(f"Wrote {count:,} predictions to {values.output}.", sys.stdout)
    return 0
