"""`export`: writes a trained run as a SavedModel."""

import sys

from absl import flags

from neurst_like.cli import runs
from neurst_like.console import show
from neurst_like.remote.folder import local_path
from neurst_like.remote.mirror import is_url


def define(values: flags.FlagValues) -> None:
    runs.define(values)
    about = "The SavedModel's folder or URL. By default, export/ in the run's folder."
    flags.DEFINE_string("output", None, about, values)


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    output = values.output or runs.inside(values, "export")
    with runs.output(values, output) as path:
        runs.call(values, "export", output=str(path))
        has_pretrained_tokenizer = (path / "assets" / "tokenizer.json").exists()
    place = "the folder that you download it to" if is_url(output) else str(local_path(output))
    lines = [
        f"Wrote {output}. To load it, and see what `model.serve(...)` takes:",
        "  import tensorflow as tf",
        *["  import tensorflow_text  # It has the tokenizer's ops."] * has_pretrained_tokenizer,
        # In one expression with the call, the model would be freed before it ran.
        f"  model = tf.saved_model.load({place!r})  # Keep `model`: it holds the weights.",
        "  print(model.serve.input_signature)",
    ]
    for line in lines:
        show(line, sys.stdout)
    return 0
