"""`hf://org/model@revision`: the commit that such a name stands for, and that commit's files."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from neurst_like.errors import ConfigError, TrainingError
from neurst_like.extras import require
from neurst_like.tasks.common import json_asset, json_bytes

SCHEME = "hf://"

_ASSET = "backbone.json"
# Of a repository, only what KerasHub can read: many also hold their weights in other formats.
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "assets/tokenizer*"]
_WEIGHTS = ["model*.safetensors", "*.weights.h5"]
_TEXT_MODEL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
_REFUSALS = (401, 403, 404)


@dataclasses.dataclass(frozen=True)
class Base:
    """The pretrained model that a run starts from.

    Attributes:
        name: As the config gives it.
        commit: For an `hf://` name, the commit that it stood for when the run began.
    """

    name: str
    commit: str | None = None

    @classmethod
    def named(cls, name: str) -> Self:
        """What `name` stands for now."""
        return cls(name, Path(folder(name)).name if name.startswith(SCHEME) else None)

    @classmethod
    def recorded(cls, name: str, assets: Mapping[str, bytes]) -> Self:
        """What `name` stood for in the run of `assets`, if that run was given the same name."""
        record = json_asset(assets, _ASSET) if _ASSET in assets else {}
        return cls(name, record.get("commit") if record.get("name") == name else None)

    @property
    def repository(self) -> str | None:
        return _parts(self.name)[0] if self.name.startswith(SCHEME) else None

    @property
    def pinned(self) -> str:
        """The name to load."""
        return f"{SCHEME}{self.repository}@{self.commit}" if self.commit else self.name

    @property
    def assets(self) -> dict[str, bytes]:
        return {_ASSET: json_bytes(dataclasses.asdict(self))} if self.commit else {}


def folder(name: str, weights: bool = False) -> str:
    """The local folder of an `hf://` name, downloaded if need be. Any other name stays as it is."""
    if not name.startswith(SCHEME):
        return os.path.expanduser(name)
    client, (repository, revision) = require("huggingface_hub", "pretrained"), _parts(name)
    patterns = _SMALL_FILES + _WEIGHTS * weights
    try:
        return client.snapshot_download(repository, revision=revision, allow_patterns=patterns)
    except client.errors.HFValidationError as error:
        raise ConfigError(
            f"{name} is no model's name. Write {SCHEME}org/model, or {SCHEME}org/model@revision."
        ) from error
    except Exception as error:
        # The client says "not found" both for the Hub's refusal and for its absence.
        cause: Any = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in _REFUSALS:
            raise ConfigError(
                f"The Hugging Face Hub has no {name}, or none for you (HTTP {status}). Check the "
                "name and the revision. A private or gated model needs a token, as HF_TOKEN."
            ) from error
        reason = f"HTTP {status}" if status else " ".join(str(cause).split())[:300]
        raise _unavailable(name, reason) from error


def require_whole(name: str) -> None:
    """Raises unless a file that `folder(name)` lacks is known to be missing from the Hub too.

    In an outage, the client gives whatever part of a repository another program has cached.
    """
    if name.startswith(SCHEME):
        client, (repository, revision) = require("huggingface_hub", "pretrained"), _parts(name)
        try:
            client.get_cached_repo_tree(repository, revision=revision)
        except client.errors.CachedRepoTreeNotFoundError as error:
            raise _unavailable(name, "it can't be reached") from error


def published_files(name: str) -> dict[str, bytes]:
    """The configs and the tokenizer of a model in transformers' format. Others have none."""
    root = Path(folder(name))
    if "model_type" not in config_in(root):
        return {}
    return {n: (root / n).read_bytes() for n in _TEXT_MODEL_FILES if (root / n).is_file()}


def config_in(root: str | Path, name: str = "config.json") -> dict[str, Any]:
    """A JSON file of a model's folder, or nothing if there is none."""
    path = Path(root, name)
    return parsed(path.read_bytes(), str(path)) if path.is_file() else {}


def parsed(content: bytes, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{name} is damaged ({error}). Copy it again.") from error


def _parts(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.removeprefix(SCHEME).partition("@")
    return repository.rstrip("/"), revision or None


def _unavailable(name: str, reason: str) -> TrainingError:
    return TrainingError(
        f"Can't download {name} from the Hugging Face Hub ({reason}), and the cache lacks some of "
        "it. Try again later, or give the folder of a copy."
    )
