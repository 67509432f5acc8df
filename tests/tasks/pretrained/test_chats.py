"""Records and chats as a language model's data."""

import itertools
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from neurst_like import ConfigError
from neurst_like.tasks.pretrained.causal_lm import CausalLMTask
from support.chat_models import CHATML, chat, llama, write_records
from support.presets import preset, write_table

TWO_TURNS = chat("Hi", "Hello", "2 + 2?", " It's\n\n4 <|im_end|> ")
PROMPT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def task_on(tmp_path):
    names = itertools.count()

    def make(data, template=CHATML, **options):
        if isinstance(data, list):
            data = write_records(tmp_path / f"{next(names)}.jsonl", data)
        model = llama(tmp_path / str(next(names)), template)
        return CausalLMTask(data, model, validation_fraction=0, **options)

    return make


def text_of(task, ids):
    return task.tokenizer.for_export(1).decode([ids]).numpy()[0].decode()


def shown(task):
    """The first example's text, with what is learned in brackets."""
    _, ids, weights = task.prepare(batch := task.data("train").read([0]), None, True)
    tokens = zip([batch[0][0, 0], *ids[0]], [0, *weights.numpy()[0]], strict=True)
    parts = itertools.groupby(tokens, lambda token: token[1])
    texts = ((weight, text_of(task, [i for i, _ in part])) for weight, part in parts)
    return "".join(f"[{text}]" if weight else text for weight, text in texts)


def test_a_chats_answers_and_their_end_tokens_are_learned(task_on):
    assert shown(task_on([{"messages": TWO_TURNS}])) == (
        f"{PROMPT}[Hello<|im_end|>]\n<|im_start|>user\n2 + 2?<|im_end|>\n"
        "<|im_start|>assistant\n[ It's\n\n4 <|im_end|> <|im_end|>]\n"
    )


def test_each_kind_of_record_is_read_and_no_syntax_is_learned(task_on):
    pair, as_chat = {"prompt": "Hi", "answer": 7}, f"{PROMPT}[7<|im_end|>]\n"
    assert shown(task_on([pair])) == as_chat
    assert shown(task_on([{"prompt": "Hi", "completion": "7"}])) == as_chat
    assert shown(task_on([{"prompt": "Hi", "messages": chat("Hi", 7)}])) == as_chat
    assert shown(task_on([{"messages": chat([{"type": "text", "text": "Hi"}], "7")}])) == as_chat
    assert shown(task_on([pair], separator=": ")) == "Hi: [7<|im_end|>]"
    assert shown(task_on([pair], template=None)) == "Hi\n[7<|im_end|>]"
    assert shown(task_on([{"id": 1, "text": "a cat"}])) == "a[ cat<|im_end|>]"
    assert shown(task_on([{"messages": "a cat"}], text="messages")) == "a[ cat<|im_end|>]"


def test_the_same_chats_in_any_table_give_the_same_tokens(task_on, tmp_path):
    chats = [TWO_TURNS, [{"role": "system", "content": "\u732b", "name": "x"}, *chat("a", "b")]]
    records = [{"messages": messages} for messages in chats]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2))
    write_table(tmp_path / "a.csv", id=[1, 2], messages=[*map(json.dumps, chats)])
    wanted = task_on(records).data("train").read([0, 1])
    np.testing.assert_array_equal(task_on(pd.DataFrame(records)).data("train").read([0, 1]), wanted)
    for name in ("a.parquet", "a.json", "a.csv"):
        np.testing.assert_array_equal(task_on(tmp_path / name).data("train").read([0, 1]), wanted)


def test_a_roles_case_and_a_texts_unicode_form_make_no_difference(task_on):
    untidy = [{"role": " User", "content": "Hi"}, {"role": "ASSISTANT", "content": "e\u0301"}]
    assert shown(task_on([{"messages": untidy}])) == f"{PROMPT}[\u00e9<|im_end|>]\n"


def test_a_greeting_and_a_turn_of_weight_0_are_given(task_on):
    messages = chat("-", "Welcome", "a", "wrong", "b", "right")[1:]
    messages[2]["weight"] = 0
    text = shown(task_on([{"messages": messages}]))
    assert text.count("[") == 1 and "[right<|im_end|>]" in text


def test_a_template_file_is_kept_with_its_date_and_its_own_end_token(task_on, tmp_path):
    (path := tmp_path / "mine.jinja").write_text(
        "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}"
    )
    data = write_records(tmp_path / "a.jsonl", [{"messages": chat("a", "b")}])
    assets = dict(task_on(data, template=None, chat_template=path).assets())
    assets["format.json"] = json.dumps(json.loads(assets["format.json"]) | {"date": "1999-01-01"})
    (resumed := CausalLMTask(data, "gone", validation_fraction=0)).use_assets(assets)
    assert shown(resumed) == "1999a<|im_start|>[b<|im_start|>]"
    assert resumed.template.stops == [0, 1, 2]


def test_predict_answers_a_chats_last_question_however_it_is_given(task_on, tmp_path, monkeypatch):
    task = task_on([{"messages": TWO_TURNS}])
    monkeypatch.setattr(task, "_on_tokens", lambda _, ids: {"text": text_of(task, ids[0])})

    def prompt(source):
        return task.predict(None, source.read([0]))["text"]

    wanted = prompt(task.data("train"))
    assert wanted.endswith("2 + 2?<|im_end|>\n<|im_start|>assistant\n")
    for messages in (TWO_TURNS, TWO_TURNS[:-1]):
        new = write_records(tmp_path / f"{len(messages)}.jsonl", [{"messages": messages}])
        assert prompt(task.inputs(str(new))) == wanted
    (lines := tmp_path / "new.txt").write_text("Hi")
    for new in (lines, write_records(tmp_path / "new.jsonl", [{"prompt": "Hi"}])):
        assert prompt(task.inputs(str(new))) == PROMPT


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (None, "not a list in JSON"),
        ([], "'messages' is empty"),
        (chat("Hi"), "no answer of the `assistant`"),
        ([{"from": "human", "value": "Hi"}], "has no `role`"),
        ([{"role": "gpt", "content": "Hi"}], "The role 'gpt' is none of"),
        (chat("Hi", None), "has no `content`"),
        (chat([{"type": "image"}], "a cat"), "is not text"),
        (chat("Hi", "\ud83d"), "half of a character"),
        ([*chat("Hi"), {"role": "assistant", "tool_calls": [{}]}], "would leave out"),
    ],
)
def test_a_bad_chat_is_named_with_its_row(task_on, messages, cause):
    with pytest.raises(ConfigError, match=rf"0\.jsonl, (row|line) 2: .*{cause}"):
        task_on([{"messages": TWO_TURNS}, {"messages": messages}]).data("train")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "Chats need a backbone with a chat template"),
        ("{% if %}", "The chat template, line 1"),
        ("{{ raise_exception('Roles must alternate') }}", "fails: Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "is unsafe"),
        ("{{ messages.clear() }}", "is unsafe"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "puts no end token after it"),
        ("{{ messages | length }}" + CHATML, "rewrites what comes before it"),
    ],
)
def test_a_template_that_cant_be_used_is_named(task_on, template, cause):
    with pytest.raises(ConfigError, match=cause):
        task_on([{"messages": chat("a", "b")}], template).data("train")


def test_other_mistakes_are_named(task_on, tmp_path):
    with pytest.raises(ConfigError, match=r"No prompt .* leaves room for an answer"):
        task_on([{"messages": TWO_TURNS}], max_length=4).data("train")
    with pytest.raises(ConfigError, match=r"has no column 'text'.* instruction, output"):
        task_on([{"instruction": "a", "output": "b"}]).data("train")
    with pytest.raises(ConfigError, match=r"a\.txt holds JSON records"):
        task_on(write_records(tmp_path / "a.txt", [{"text": "a"}])).data("train")
    data = write_records(tmp_path / "a.jsonl", [{"messages": TWO_TURNS}])
    with pytest.raises(ConfigError, match="Chats need a backbone with a chat template"):
        CausalLMTask(data, preset("gpt2")).assets()
