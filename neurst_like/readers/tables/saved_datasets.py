"""The folders that Hugging Face's `save_to_disk` writes."""

import dataclasses
import json
import posixpath

from neurst_like.errors import ConfigError
from neurst_like.readers.files import File


@dataclasses.dataclass(frozen=True, slots=True)
class Shard(File):
    """One Arrow file of a dataset. `columns` are those that its format shows, or None for all."""

    columns: tuple[str, ...] | None


def saved_shards(files: list[File]) -> list[File]:
    """The shards that the datasets among `files` list as their own.

    Beside them may lie the results of `map` and `filter`, or the shards of an earlier save.
    """
    by_path = {file.path: file for file in files}
    folders = {posixpath.dirname(file.path) for file in files if file.suffix == ".arrow"}
    shards: list[File] = []
    for state in (file for file in files if posixpath.basename(file.path) == "state.json"):
        if (folder := posixpath.dirname(state.path)) not in folders:
            continue
        try:
            facts = json.loads(state.read())
            paths = [f"{folder}/{each['filename']}" for each in facts["_data_files"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{state.path} is damaged ({error}). Save it again.") from error
        shown = None if facts.get("_output_all_columns") else facts.get("_format_columns")
        for path in paths:
            if path not in by_path:
                raise ConfigError(
                    f"{path} is missing, though {state.path} lists it. Copy it again."
                )
            file = by_path[path]
            shards.append(Shard(path, file.name, file.size, file.version, shown and tuple(shown)))
    return shards
