"""Reads gin files without running anything that they import, and so without TensorFlow."""

import dataclasses
import graphlib
import io
import re
import tokenize
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gin import config_parser

from neurst_like import redaction
from neurst_like.errors import ConfigError, suggest

BUNDLED = Path(__file__).parent.parent / "configs"

_MAX_FILE_BYTES = 4 << 20
_MAX_FILES = 1000
_MAX_DEPTH = 50  # Of includes, and of macros.
_MAX_EXPANDED_VALUES = 10_000_000
_STRING_OR_COMMENT = re.compile(r"""(?s)('{3}|"{3}).*?\1|(['"])(?:\\.|[^\\\n])*?\2|#[^\n]*""")


@dataclasses.dataclass(frozen=True)
class Reference:
    selector: str
    called: bool

    def __repr__(self) -> str:
        return f"@{self.selector}{'()' if self.called else ''}"


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Binding:
    """`scope/selector.parameter = value`. A macro's definition has no parameter."""

    scope: str
    selector: str
    parameter: str
    value: Any
    place: str
    origin: Path | None = None  # The file that it is in. None for the command line.

    @property
    def key(self) -> str:
        scoped = f"{self.scope}/{self.selector}" if self.scope else self.selector
        return f"{scoped}.{self.parameter}" if self.parameter else scoped

    def __str__(self) -> str:
        return f"{self.key} = {self.value!r}"


@dataclasses.dataclass(frozen=True)
class Config:
    """Files with their includes spelt out, then the command line's bindings, in order."""

    paths: list[Path]  # Every file that was read.
    imports: list[tuple[str, str]]  # Each statement, with its place.
    bindings: list[Binding]
    named: list[Path] = dataclasses.field(default_factory=list)  # The files that were not included.

    def in_force(self) -> list[Binding]:
        """The last binding of each key, in order: two keys may be spellings of one parameter."""
        last = {binding.key: binding for binding in self.bindings}
        return [binding for binding in self.bindings if last[binding.key] is binding]

    def comparable(self) -> dict[str, str]:
        """The values in force, as hosts compare them: without secrets, which may differ."""
        masked = read_text(redaction.redact_gin("\n".join(map(str, self.in_force()))))
        return {f"binding of {binding.key}": repr(binding.value) for binding in masked.bindings}

    def value(self, key: str, default: Any = None) -> Any:
        """The last value given to `key`, through macros."""
        found = default
        for binding in self.bindings:
            if f".{binding.key}".endswith(f".{key}") and not binding.scope:
                found = binding.value
        macros = self.macros()
        while isinstance(found, Macro):
            found = macros[found.name].value if found.name in macros else default
        return found

    def macros(self) -> dict[str, Binding]:
        """The last definition of each."""
        return {binding.key: binding for binding in self.bindings if not binding.parameter}


def read(files: Sequence[str], params: Sequence[str] = ()) -> Config:
    config = Config([], [], [])
    for name in files:
        _add_file(config, name, ())
    for param in params:
        _add_text(config, param, f'--gin_param="{without_secrets(param)}"', ())
    _check_macros(config.macros())
    text = "\n".join(map(str, config.bindings))
    redaction.remember(secret for _, secret in redaction.secrets_in_gin(text))
    return config


def read_text(text: str) -> Config:
    config = Config([], [], [])
    _add_text(config, text, "the config", ())
    return config


def without_secrets(binding: str) -> str:
    """A binding as the user typed it, which may lack its quotes, made fit to show."""
    key, equals, _ = binding.partition("=")
    is_secret = redaction.is_secret(key.rpartition(".")[2], redaction.MASK)
    return f"{key}={redaction.MASK}" if equals and is_secret else redaction.redact_gin(binding)


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside a bound value that is not a list, a tuple or a dict."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def find(name: str, including: Path | None = None) -> Path:
    """The user's own file if there is one, else the bundled one."""
    path = Path(name)
    candidates = [path]
    if including:
        candidates.append(including.parent / path)
    if path.parent in (Path("configs"), Path()):
        candidates.append(BUNDLED / path.name)
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    known = [f"configs/{file.name}" for file in sorted(BUNDLED.glob("*.gin"))]
    known += [str(file) for file in path.parent.glob("*.gin")]
    where = f", which {including} includes" if including else ""
    raise ConfigError(f"There is no gin file {name}{where}.{suggest(name, known)}")


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


def _check_macros(macros: dict[str, Binding]) -> None:
    """Refuses those that gin would expand for ever, or for too long."""
    values = {name: list(leaves(binding.value)) for name, binding in macros.items()}
    uses = {
        name: [leaf.name for leaf in found if isinstance(leaf, Macro) and leaf.name in macros]
        for name, found in values.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(uses).static_order())
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        raise ConfigError(
            f"{macros[circle[0]].place}: the macro %{circle[0]} is defined by itself "
            f"({' -> '.join(circle)[:200]}). Give it a value of its own."
        ) from None
    depths: dict[str, int] = {}
    sizes: dict[str, int] = {}
    for name in order:
        depths[name] = 1 + max((depths[used] for used in uses[name]), default=0)
        sizes[name] = len(values[name]) + sum(sizes[used] for used in uses[name])
        if depths[name] > _MAX_DEPTH or sizes[name] > _MAX_EXPANDED_VALUES:
            raise ConfigError(
                f"{macros[name].place}: the macro %{name} is over the limit of {_MAX_DEPTH} macros "
                f"deep or {_MAX_EXPANDED_VALUES:,} values. Simplify it."
            )


def _add_file(config: Config, name: str, chain: tuple[Path, ...]) -> None:
    path = find(name, chain[-1] if chain else None)
    if chain and path.samefile(chain[-1]) and (BUNDLED / path.name).is_file():
        path = BUNDLED / path.name  # The user's configs/x.gin builds on the bundled one.
    if any(path.samefile(outer) for outer in chain):
        raise ConfigError(f"{path} includes itself, through {chain[-1]}.")
    if len(chain) > _MAX_DEPTH or len(config.paths) >= _MAX_FILES:
        raise ConfigError(
            f"{path} is over the limit of {_MAX_DEPTH} nested includes or {_MAX_FILES:,} gin "
            "files. Join some of them."
        )
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ConfigError(
                f"{path} is over the limit of {_MAX_FILE_BYTES >> 20} MiB for a gin file. "
                "Check the path, or move its data to a file of its own."
            )
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    config.paths.append(path)
    config.named.extend([] if chain else [path])
    _add_text(config, io.StringIO(text, newline=None).read(), str(path), (*chain, path))


def _add_text(config: Config, text: str, origin: str, chain: tuple[Path, ...]) -> None:
    def place(line: int | None) -> str:
        return f"{origin}, line {line}" if chain and line else origin

    try:
        statements = list(config_parser.ConfigParser(text, _Delegate()))
    except TypeError as error:
        raise ConfigError(
            f"{origin}: a dict's key can't be a list or a dict ({error}). Use a tuple."
        ) from None
    except RecursionError:
        raise ConfigError(f"{origin}: a value's brackets are nested too deeply.") from None
    except (SyntaxError, tokenize.TokenError) as error:
        # Word processors and web pages put in characters that look like gin's, or like nothing.
        code = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
        if odd := re.search(r"[^\w\t\n\r\f -~]", code):
            name = unicodedata.name(odd[0], "control character").lower()
            line = code.count("\n", 0, odd.start()) + 1
            raise ConfigError(
                f"{place(line)}: gin can't read the character U+{ord(odd[0]):04X} ({name}). "
                "Delete it, or type its plain form, such as ' for a quote."
            ) from None
        cause = str(error.args[0]).splitlines()[0].rstrip(".")
        if "malformed node" in cause or "Unable to parse value" in cause:
            cause = "the value can't be read"
        raise ConfigError(
            f"{place(getattr(error, 'lineno', None))}: {cause}. A binding is Name.parameter = "
            "value, where text is in quotes ('text'), @name is a function and %NAME a macro."
        ) from None
    for statement in statements:
        where = place(statement.location.line_num)
        if isinstance(statement, config_parser.IncludeStatement):
            _add_file(config, statement.filename, chain)
        elif isinstance(statement, config_parser.ImportStatement):
            config.imports.append((statement.format(), where))
        elif isinstance(statement, config_parser.BindingStatement):
            scope, selector, parameter, value, _ = statement
            file = chain[-1] if chain else None
            config.bindings.append(Binding(scope, selector, parameter, value, where, file))
