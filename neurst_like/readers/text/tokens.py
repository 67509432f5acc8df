"""SentencePiece vocabularies, and text as token ids."""

import io
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import optree

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers.indexed import Indexed, in_order, origins_of, summaries_of
from neurst_like.readers.store import Blobs, cached, key_of

_SAMPLED_EXAMPLES = 500_000
_LEARNED_CHARACTERS = 4000  # For each line. SentencePiece aborts on a word of 65,536.
_BATCH = 4096
_SPECIAL_IDS = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3}
_NORMALISED_BELOW = 0x30000  # Normalisation changes no character above this.
_JOINERS = "\u200c\u200d"  # They have no width, but Persian and Indic spelling needs them.


def train_vocabulary(
    sources: Source | Sequence[Source], size: int = 8000, *, keep_characters: bool = False
) -> bytes:
    """A SentencePiece BPE model of at most `size` pieces, from all the text in `sources`.

    Ids 0 to 4 are padding, unknown, start, end and `<mask>`. The model puts text in Unicode form
    NFKC, so that `²` is `2` and Chinese gets ASCII's commas. With `keep_characters`, it
    leaves alone the characters that `sources` use, as a model that writes text must.
    """
    sentencepiece = require("sentencepiece", "text")
    listed = [sources] if isinstance(sources, Source) else list(sources)

    def build(folder: Path) -> None:
        sample, model = list(_sample(listed)), io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sample),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                max_sentence_length=4 * _LEARNED_CHARACTERS,
                **_SPECIAL_IDS,
                control_symbols=["<mask>"],
                num_threads=1,
                minloglevel=2,
                **({"normalizer": _normalizer_keeping(sample)} if keep_characters else {}),
            )
        except (RuntimeError, ValueError) as error:
            raise ConfigError(
                f"Can't make a vocabulary of {size} pieces. It needs some text, and a piece for "
                f"each character in it: raise the size. ({error})"
            ) from error
        (folder / "model").write_bytes(model.getvalue())

    fingerprints = [source.fingerprint() for source in listed]
    key = key_of(fingerprints, size, keep_characters, sentencepiece.__version__)
    return (cached("vocabulary", key, build)[0] / "model").read_bytes()


def normal_forms(**model: Any) -> dict[str, str]:
    """What SentencePiece makes of each character that it changes. `model` names the rules."""
    characters = [chr(i) for i in range(1, _NORMALISED_BELOW) if not 0xD800 <= i < 0xE000]
    forms = zip(characters, _normalizer(**model).normalize(characters), strict=True)
    return {character: form for character, form in forms if form != character}


def _normalizer(**model: Any) -> Any:
    """SentencePiece's rules for characters, without those for the spaces between words."""
    return require("sentencepiece", "text").SentencePieceNormalizer(
        **model, add_dummy_prefix=False, escape_whitespaces=False, remove_extra_whitespaces=False
    )


def _normalizer_keeping(lines: list[str]) -> Any:
    used = set().union(*lines)
    rules = [
        (character, form)
        for character, form in normal_forms(rule_name="nmt_nfkc").items()
        if not (character in used and (form.strip() or character in _JOINERS))
    ]
    return require("sentencepiece", "text").SentencePieceNormalizer(
        norm_map=rules,
        add_dummy_prefix=True,
        escape_whitespaces=True,
        remove_extra_whitespaces=True,
    )


def _sample(sources: list[Source]) -> Iterator[str]:
    """Evenly spaced lines, since SentencePiece's own sampling is random."""
    total = sum(len(source) for source in sources)
    for source in sources:
        _text_structure(source)
        rows = np.arange(0, len(source), -(-total // _SAMPLED_EXAMPLES))
        for batch in in_order(len(rows), _BATCH):
            for side in optree.tree_leaves(source.read(rows[batch])):
                yield from (str(line)[:_LEARNED_CHARACTERS] for line in side if line)


def tokenize(
    source: Source,
    vocabulary: bytes,
    *,
    max_length: int = 256,
    too_long: Literal["refuse", "cut", "skip"] = "refuse",
) -> Source:
    """Encodes every string of `source` with a SentencePiece model, once, into the cache.

    A row is int32 ids: the pieces, the end mark, then zeros up to the longest of its batch.
    The source's `lengths` count the longer side of each example, end mark included.
    """
    if too_long not in ("refuse", "cut", "skip") or max_length < 2:
        raise ConfigError(
            f"too_long is {too_long!r} and max_length is {max_length}. "
            "Give 'refuse', 'cut' or 'skip', and a length of 2 or more."
        )
    structure, key = _text_structure(source), key_of(source.fingerprint(), vocabulary)
    folder, _ = cached("token-ids", key, lambda draft: _encode(source, vocabulary, draft))
    sides = [Blobs(folder / str(side)) for side in range(structure.num_leaves)]
    longest = np.max([side.sizes() // 4 for side in sides], axis=0).astype(np.int32)

    def look_up(rows: np.ndarray) -> Batch:
        return structure.unflatten([_padded(side.read(rows), max_length) for side in sides])

    fingerprint, lengths = key_of(key, max_length), longest.clip(max=max_length)
    tokens = Indexed(len(source), look_up, fingerprint, lengths, origins=origins_of(source))
    tokens.summaries = summaries_of(source)
    if (fits := longest <= max_length).all() or too_long == "cut":
        return tokens
    if too_long == "skip" and fits.any():
        return tokens.subset(np.flatnonzero(fits))
    row = int(np.argmin(fits))
    text = optree.tree_leaves(source.read(np.array([row])))[0][0]
    raise ConfigError(
        f"Example {row + 1} ({text[:40]!r}...) has {longest[row]} tokens, over the limit of "
        f"{max_length}. Raise `max_length`, or set `too_long` to 'cut' or 'skip'."
    )


def _padded(blobs: list[bytes], max_length: int) -> np.ndarray:
    width = min(max(map(len, blobs), default=0) // 4, max_length)
    padded = np.zeros((len(blobs), width), np.int32)
    for blob, row in zip(blobs, padded, strict=True):
        ids = np.frombuffer(blob, np.int32)
        last = min(len(ids), width) - 1
        row[:last], row[last] = ids[:last], ids[-1]  # A row that is cut keeps its end mark.
    return padded


def _encode(source: Source, vocabulary: bytes, folder: Path) -> None:
    try:
        model = require("sentencepiece", "text").SentencePieceProcessor(model_proto=vocabulary)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ConfigError("The vocabulary must be the bytes of a SentencePiece model.") from error
    if not vocabulary or model.pad_id() != 0 or model.eos_id() < 0:
        raise ConfigError("The vocabulary needs an end mark, and padding at id 0. Train it so.")

    normalize = _normalizer(model_proto=vocabulary).normalize

    def composed(line: str) -> str:
        """SentencePiece joins only some letters to their accents. An export joins all, as here."""
        return line if line.isascii() else unicodedata.normalize("NFC", normalize(line))

    def encoded(side: int) -> Iterator[bytes]:
        for rows in in_order(len(source), _BATCH):
            lines = optree.tree_leaves(source.read(rows))[side].tolist()
            for ids in model.encode([*map(composed, lines)], add_eos=True):
                yield np.array(ids, np.int32).tobytes()

    for side in range(_text_structure(source).num_leaves):
        Blobs.write(folder / str(side), encoded(side))


def _text_structure(source: Source) -> optree.PyTreeSpec:
    if len(source):
        sides, structure = optree.tree_flatten(source.read(np.zeros(1, np.int64)))
        if all(isinstance(side[0], str) for side in sides):
            return structure
    raise ConfigError("This needs a source of strings, such as read_text or read_parallel_text.")
