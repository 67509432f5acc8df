"""`report`: draws runs' curves on a page."""

import contextlib
import sys

from absl import flags

from neurst_like.config import trust
from neurst_like.console import show
from neurst_like.errors import ConfigError
from neurst_like.remote.folder import local_path
from neurst_like.remote.mirror import fetched, is_url, published
from neurst_like.reports.page import write_report
from neurst_like.reports.runs import FILES
from neurst_like.reports.values import plain

ARGUMENTS = "RUN [RUN ...]"


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "output",
        None,
        "The file or URL to write. By default RUN/report.html for one run, and report.html in the "
        "working directory for several.",
        values,
    )


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments or not all(arguments):
        raise ConfigError("Name at least one run: a model_dir, here or at a URL.")
    beside = f"{arguments[0].rstrip('/')}/" if len(arguments) == 1 else ""
    if beside and not (values.output or is_url(beside)):
        trust.require_no_link_out(local_path(beside), "report.html", "Name an --output.")
    output = values.output or f"{beside}report.html"
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(fetched(name, only=FILES)) for name in arguments]
        for name, folder in zip(arguments, folders, strict=True):
            if not folder.is_dir():  # Or writing the page would make it.
                raise ConfigError(f"{name} is not a folder. Name a run's model_dir.")
        write_report(folders, stack.enter_context(published(output)), arguments)
    show(f"Wrote {plain(output)}.", sys.stdout)
    return 0
