"""`export`: writes a trained run as a SavedModel, or for Hugging Face's libraries."""

import sys
from pathlib import Path

from absl import flags

from neurst_like.cli import runs
from neurst_like.console import show
from neurst_like.errors import ConfigError, suggest
from neurst_like.remote.folder import local_path
from neurst_like.remote.mirror import is_url

# Each format's default folder in the run, and the function of `config.uses` that writes it.
_FORMATS = {
    "saved_model": ("export", "export"),
    "transformers": ("export-transformers", "export_transformers"),
    "peft": ("export-peft", "export_peft"),
}
# What Hugging Face's libraries may read, if they find it in a model's folder.
_LOADED_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin", ".model")


def define(values: flags.FlagValues) -> None:
    runs.define(values)
    flags.DEFINE_string("format", "saved_model", f"One of {', '.join(_FORMATS)}.", values)
    about = "A folder or URL. By default, export/ or export-FORMAT/ in the run's folder."
    flags.DEFINE_string("output", None, about, values)


def run(values: flags.FlagValues, arguments: list[str]) -> int:
    if (format := values.format) not in _FORMATS:
        hint = suggest(format, _FORMATS)
        raise ConfigError(f"--format must be one of {', '.join(_FORMATS)}.{hint}")
    default, function = _FORMATS[format]
    output = values.output or runs.inside(values, default)
    place = "the folder that you download it to" if is_url(output) else str(local_path(output))
    with runs.output(values, output) as path:
        base = runs.call(values, function, output=str(path))
        if format == "saved_model":
            lines = _to_load_saved_model(path, place)
        else:
            if not is_url(output):
                _require_no_other_model(Path(place), path, base)
            lines = _to_load_with_torch(format, place)
    for line in [f"Wrote {output}. {lines[0]}", *(f"  {line}" for line in lines[1:])]:
        show(line, sys.stdout)
    return 0


def _require_no_other_model(target: Path, made: Path, base: str | None) -> None:
    """An export replaces files of the same name, and leaves the others where they are."""
    if base and target.resolve() == local_path(base).resolve():
        raise ConfigError(f"{target} is the run's base, which it needs. Name another --output.")
    for path in sorted(target.glob("*")):
        if path.suffix in _LOADED_SUFFIXES and not (made / path.name).exists():
            raise ConfigError(
                f"{target} holds {path.name}, which is no part of this export and might be loaded "
                "with it. Name another --output."
            )


def _to_load_saved_model(made: Path, place: str) -> list[str]:
    has_pretrained_tokenizer = (made / "assets" / "tokenizer.json").exists()
    return [
        "To load it, and see what `model.serve(...)` takes:",
        "import tensorflow as tf",
        *["import tensorflow_text  # It has the tokenizer's ops."] * has_pretrained_tokenizer,
        # In one expression with the call, the model would be freed before it ran.
        f"model = tf.saved_model.load({place!r})  # Keep `model`: it holds the weights.",
        "print(model.serve.input_signature)",
    ]


def _to_load_with_torch(format: str, place: str) -> list[str]:
    load = f"transformers.AutoModelForCausalLM.from_pretrained({place!r})"
    if format == "peft":  # Without a dtype, it would compute in that of the base's file.
        load = f"peft.AutoPeftModelForCausalLM.from_pretrained({place!r}, dtype='float32')"
    return [
        "To load it:",
        "import peft, transformers" if format == "peft" else "import transformers",
        f"model = {load}",
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({place!r})",
    ]
