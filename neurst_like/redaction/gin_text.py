"""Finds the secrets in the text of gin bindings, which need not be valid, and masks them."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from neurst_like.redaction.names import is_secret
from neurst_like.redaction.text import MASK, redact_remembered, redact_urls, secrets_in_urls

_STRING = r"""[bBrRuU]{0,2}(?:'{3}.*?'{3}|"{3}.*?"{3}|'(?:\\.|[^\\\n'])*'|"(?:\\.|[^\\\n"])*")"""
_LEXEME = re.compile(
    rf"(?P<string>{_STRING}(?:\s*{_STRING})*)|#[^\n]*|\\\r?\n|(?P<word>[%@]?[\w./]+)|\n|\S",
    re.DOTALL,
)
_REQUIRED = "%gin.REQUIRED"


class _Macro(NamedTuple):
    name: str


class _Leaf(NamedTuple):
    """A string, a whole number or a macro in the value that is bound to `key`.

    `names` are what it is called there: the parameter, and the keys of the dicts around it.
    """

    key: str
    names: tuple[str, ...]
    value: Any
    span: tuple[int, int]


def secrets_in_gin(text: str) -> Iterator[tuple[str, str]]:
    """Each secret, with the key of the binding that spells it out."""
    for leaf, named_secret in _literals(text):
        value = leaf.value.decode("latin-1") if isinstance(leaf.value, bytes) else str(leaf.value)
        if named_secret:
            # An error may quote only the part of a header that follows "Bearer".
            yield from ((leaf.key, secret) for secret in {value, *value.split()[-1:]})
        yield from ((leaf.key, secret) for secret in secrets_in_urls(value))


def redact_gin(text: str) -> str:
    """The same bindings without their secrets, such that reading them shows what is missing."""
    pieces, done = [], 0
    for leaf, named_secret in _literals(text):
        if named_secret:
            masked = repr(MASK)
        elif not isinstance(leaf.value, str):
            continue
        elif redact_remembered(plain := redact_urls(leaf.value)) != plain:
            masked = _REQUIRED  # Under an ordinary name, *** would pass for the value itself.
        elif plain != leaf.value:
            masked = repr(plain)
        else:
            continue
        pieces += [text[done : leaf.span[0]], masked]
        done = leaf.span[1]
    return "".join([*pieces, text[done:]])


def _literals(text: str) -> Iterator[tuple[_Leaf, bool]]:
    """Each literal, and whether it has a secret's name: here, or wherever its macro is used."""
    leaves = list(_leaves(text))
    aliases: dict[str, set[str]] = {}
    uses = [leaf for leaf in leaves if isinstance(leaf.value, _Macro)]
    grown = True
    while grown:
        grown = False
        for use in uses:
            known = aliases.setdefault(use.value.name, set())
            own = (name for name in use.names if is_secret(name, MASK))
            if new := {*own, *aliases.get(use.key, ())} - known:
                known |= new
                grown = True
    for leaf in leaves:
        if not isinstance(leaf.value, _Macro):
            names = (*leaf.names, *aliases.get(leaf.key, ()))
            yield leaf, any(is_secret(name, leaf.value) for name in names)


def _leaves(text: str) -> Iterator[_Leaf]:
    lexemes = list(_LEXEME.finditer(text))
    key = ""
    names: list[str] = []  # One name for the parameter, and one for each open bracket.
    for lexeme, following in zip(lexemes, [*lexemes[1:], None], strict=False):
        word, after = lexeme[0], following and following[0]
        if lexeme["word"] and after == "=" and len(names) <= 1:
            key, names = word, [re.split(r"[./]", word)[-1]]
        elif not names:
            continue
        elif word == "\n" and len(names) == 1:
            names = []
        elif word in ("(", "[", "{"):
            names.append("")
        elif word in (")", "]", "}") and len(names) > 1:
            names.pop()
        elif lexeme["string"] and after == ":" and len(names) > 1:
            names[-1] = str(_literal(word))
            yield _Leaf(key, (), _literal(word), lexeme.span())
        elif lexeme["string"] or word.isdecimal():
            yield _Leaf(key, tuple(names), _literal(word), lexeme.span())
        elif lexeme["word"] and word.startswith("%"):
            yield _Leaf(key, tuple(names), _Macro(word[1:]), lexeme.span())


def _literal(source: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes such as \d in a pattern.
            return ast.literal_eval(f"({source})")
    except (SyntaxError, ValueError):
        return source
