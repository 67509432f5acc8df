"""`evaluate`: scores a trained run."""

import contextlib

from absl import flags

from neurst_like import files
from neurst_like.cli import options, runs
from neurst_like.console import listed


def define(values: flags.FlagValues) -> None:
    runs.define(values)
    runs.define_split(values, "validation")
    flags.DEFINE_string("output", None, "A file or URL for the results, as JSON.", values)
    options.define_job(values)


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    runs.check_split(values.split)
    with contextlib.ExitStack() as stack:
        path = values.output and stack.enter_context(runs.output(values, values.output))
        results = runs.call(values, "evaluate", split=values.split)
        if options.is_chief(values):
            print(f"{values.split}: {listed(results)}")
            if path:
                files.write_text(path, files.strict_json(results, indent=2) + "\n")
    return 0
