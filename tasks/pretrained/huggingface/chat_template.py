"""A model's chat template, rendered as transformers renders it, and the answers in its text."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.tasks.pretrained.huggingface.hub import parsed
from neurst_like.tasks.pretrained.huggingface.tokenizer import PublishedTokenizer

FILE = "chat_template.jinja"

Span = tuple[int, int]
# What a `generation` block is put between. Halves of characters, so no valid text has them.
_OPENS, _CLOSES = "\ud800", "\udc00"
_SOME_TEXT = "\ue000\ue001"  # Private use: no template has these, or changes them.
_QUESTION = {"role": "user", "content": "Hello"}


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


def template_in(files: Mapping[str, bytes]) -> str | None:
    """The template among a model's files. Of several that have names, the default one."""
    if FILE in files:
        return files[FILE].decode()
    name = "tokenizer_config.json"
    found = parsed(files.get(name, b"{}"), f"The backbone's {name}").get("chat_template")
    if isinstance(found, list):
        return {each["name"]: each["template"] for each in found}.get("default")
    return found


class ChatTemplate:
    """`today` is the date for a template that shows one, so that a resume has the same text."""

    def __init__(self, source: str, tokenizer: PublishedTokenizer, today: datetime.date) -> None:
        self._source, self.tokenizer = source, tokenizer
        self.key = tokenizer.key, today.isoformat() if "strftime_now" in source else None
        jinja2 = require("jinja2", "pretrained")
        try:
            self._template = _sandbox().from_string(source, {"strftime_now": today.strftime})
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"The chat template, line {error.lineno}: {error.message}") from error

    def prompt(self, chat: Chat) -> str:
        """The text that the assistant's next turn follows."""
        return _unmarked(self._rendered(chat, add_generation_prompt=True))[0]

    def around_a_question(self) -> tuple[str, str]:
        """What goes before and after a user's one message, to make a prompt of it."""
        text = self.prompt(Chat([_QUESTION | {"content": _SOME_TEXT}]))
        before, _, after = text.partition(_SOME_TEXT)
        return before, after

    def with_answers(self, chat: Chat) -> tuple[str, list[Span]]:
        """A chat's text, and the characters of each answer that is to be learned."""
        text, spans = _unmarked(self._rendered(chat))
        turns = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
        wanted = [chat.messages[i].get("weight") != 0 for i in turns]
        if not spans:
            # A turn that opens the chat answers nothing, and most templates can't prompt for it.
            answers = [i for i, is_wanted in zip(turns, wanted, strict=True) if i and is_wanted]
            return text, [self._answer_in(text, chat, i) for i in answers]
        if all(wanted):
            return text, spans
        if len(spans) != len(turns):
            raise ConfigError("The chat template's `generation` blocks can't be given a `weight`.")
        return text, [span for span, is_wanted in zip(spans, wanted, strict=True) if is_wanted]

    @functools.cached_property
    def stops(self) -> list[int]:
        """The model's end tokens, and the special token that follows an answer in this template."""
        chat = Chat([_QUESTION, {"role": "assistant", "content": _SOME_TEXT}])
        after = _unmarked(self._rendered(chat))[0].partition(_SOME_TEXT)[2].lstrip()
        first = self.tokenizer.split([after])[0].ids[:1]
        return sorted({*self.tokenizer.stops, *(self.tokenizer.added.keys() & first)})

    def _answer_in(self, text: str, chat: Chat, turn: int) -> Span:
        """From the end of the turn's prompt to the end of the token that closes the turn."""
        prompt = self.prompt(Chat(chat.messages[:turn], chat.tools))
        stop = re.compile("|".join(re.escape(self.tokenizer.text_of(i)) for i in self.stops))
        quoted = len(stop.findall(chat.messages[turn].get("content", "")))
        ends = [match.end() for match in stop.finditer(text, len(prompt))][quoted:]
        if not text.startswith(prompt) or not ends:
            fault = "puts no end token after it" if not ends else "rewrites what comes before it"
            raise ConfigError(
                f"Can't tell where message {turn + 1} is, since the chat template {fault}. Set "
                "CausalLMTask.chat_template to one that has each answer in a `generation` block."
            )
        return len(prompt), ends[0]

    def _rendered(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        if "tool_calls" not in self._source and any(m.get("tool_calls") for m in chat.messages):
            raise ConfigError("The chat has tool_calls, which the chat template would leave out.")
        try:
            return self._template.render(
                chat._asdict() | self.tokenizer.marks,
                documents=None,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ConfigError(f"The chat template fails: {error}") from error


def _unmarked(marked: str) -> tuple[str, list[Span]]:
    """The text without the marks of `generation` blocks, and where those blocks are in it."""
    marks = re.compile(f"[{_OPENS}{_CLOSES}]")
    places = [match.start() - count for count, match in enumerate(marks.finditer(marked))]
    return marks.sub("", marked), list(zip(places[::2], places[1::2], strict=False))


@functools.cache
def _sandbox() -> Any:
    """Jinja with transformers' settings and additions. A template is someone else's code."""
    from jinja2 import TemplateError, ext, nodes, sandbox, utils

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

        def _marked(self, caller: Callable[[], str]) -> str:
            return _OPENS + caller() + _CLOSES

    class Namespace(utils.Namespace):
        """Hides what a template stores under the names of Python's special methods."""

        def __getattribute__(self, name: str) -> Any:
            if name.startswith("__") and name != "__class__":
                raise AttributeError(name)
            return super().__getattribute__(name)

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML, and sorts the keys."""
        layout = {
            key: options[key] for key in options.keys() & {"indent", "separators", "sort_keys"}
        }
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    # The class `dict` itself would let a template change the messages, as `dict.clear(message)`.
    environment.globals |= {"dict": lambda *items, **keys: dict(*items, **keys)}
    environment.globals |= {"namespace": Namespace, "raise_exception": raise_exception}
    return environment
