import io
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neurst_like import redaction
from neurst_like.config import files
from neurst_like.errors import ConfigError
from neurst_like.redaction import is_secret, redact, redact_gin, redact_value, secrets_in_gin


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction.text, "_remembered", set())
    monkeypatch.setattr(redaction.text, "_any_remembered", None)


@pytest.mark.parametrize(
    "shown",
    [
        "sftp://ann:***@host:22/runs/a@b",
        "redis://:***@host",
        "https://***@github.com/a/b",
        "https://***:x-oauth-basic@github.com/a/b",
        "zip://a.csv::ftp://ann:***@host/a.zip",
        "Can't read 'https://a.blob.core.windows.net/c/x.csv?sv=2022&sig=***'.",
        "https://b.s3.amazonaws.com/x?X-Amz-Credential=***&X-Amz-Expires=60&X-Amz-Signature=***",
        "https://storage.googleapis.com/b/x?X-Goog-Signature=***",
        "Max retries exceeded with url: /x.csv?access_token=*** (Caused by a timeout)",
        "https://host/x?a=1&amp;apiKey=***.",
    ],
)
def test_a_urls_secrets_are_masked(shown):
    assert redact(shown.replace("***", "s3%2Fcr-3t")) == shown == redact(shown)


@pytest.mark.parametrize("password", ["p@ss", "a/b+c", "a:b", "a#b?c", "1234", "it's", "a&key=b"])
def test_a_password_is_masked_as_people_type_it(password):
    assert redact(f"s3://ann:{password}@host/x and b@c") == "s3://ann:***@host/x and b@c"


@pytest.mark.parametrize(
    "text",
    [
        "abfs://container@account.dfs.core.windows.net/x",
        "sftp://ann@host/x",
        "http://host:8080/images/a@2x.png",
        "http://[::1]:8080/a@b",
        "hf://datasets/a/b@main/x.csv?download=true",
        "github://owner:repository@main/x.csv",
        "zip://a.csv::s3://bucket/a@b.zip",
        '{"url":"http://host:80","mail":"a@b"}',
        "the next token=cat",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "name",
    "TOKEN HF_TOKEN use_auth_token token2 password DB_PASS PGPASSWORD password_for_db apiKey "  # noqa: SIM905
    "APIKEY X-Api-Key AWS_SECRET_ACCESS_KEY client_secret Authorization credentials".split(),
)
def test_names_of_secrets(name):
    assert is_secret(name, "abc")
    assert not any(is_secret(name, value) for value in (None, True, ""))


@pytest.mark.parametrize(
    "name",
    "tokenizer micro_batch_tokens eos_token mask_token start_of_text_token token_pattern key "  # noqa: SIM905
    "label_key password_file TOKEN_PATH author forward_pass secretary".split(),
)
def test_names_of_other_things(name):
    assert not is_secret(name, "abc")


def test_a_token_that_is_markup_or_an_id_is_no_secret():
    assert not any(is_secret("user_token", value) for value in ("<|user|>", "[USER]", 7))
    assert is_secret("password", 123456)


CONFIG = """\
import task
A = %B
B = {secret}
task.data.token = %A  # token = 'a comment'
task.data.options = \\
    {{'user': 'ann',
     'auth': ({secret},),
     'eos_token': '</s>'}}
task.data.url = 'sftp://ann:{password}@host/x'
secret/task.data.size = 3
"""


def test_gin_text_loses_its_secrets_and_nothing_else():
    text = CONFIG.format(secret="'x' 'yz'", password="pw")
    assert redact_gin(text) == CONFIG.format(secret="'***'", password="***")
    found = {("B", "xyz"), ("task.data.options", "xyz"), ("task.data.url", "pw")}
    assert set(secrets_in_gin(text)) == found


def test_a_secret_that_is_repeated_under_an_ordinary_name_becomes_required():
    redaction.remember(["T0kenValue"])
    assert redact_gin("f.header = 'Bearer T0kenValue'") == "f.header = %gin.REQUIRED"


@given(st.text(min_size=1))
def test_any_password_leaves_the_same_valid_gin(password):
    masked = redact_gin(f"f.password = {password!r}\nf.size = 3\n")
    assert [binding.value for binding in files.read_text(masked).bindings] == ["***", 3]


def test_a_remembered_secret_is_masked_in_any_spelling_unless_it_is_short():
    redaction.remember(["Pa%2Fss\\w0rd", "1"])
    text = r"Pa/ss\w0rd, Pa%2Fss%5Cw0rd and 'Pa/ss\\w0rd' at step 1"
    assert redact(text) == "***, *** and '***' at step 1"


def test_settings_are_masked_by_name_at_any_depth():
    settings = {"a": [{"token": "x", "n": 1}], "credentials": {"id": "y"}, "u": ("ftp://a:b@c",)}
    assert redact_value(settings) == {
        "a": [{"token": "***", "n": 1}],
        "credentials": {"id": "***"},
        "u": ("ftp://a:***@c",),
    }


def test_a_models_config_loses_its_secrets_and_keeps_its_vocabulary():
    redaction.remember(["dragon"])
    words = ["dragon", "http://host/?key=1"]
    config = {"config": {"token": "dragon", "vocabulary": words, "urls": ["ftp://a:dragon@c"]}}
    assert redaction.redact_model_config(config) == {
        "config": {"token": "***", "vocabulary": words, "urls": ["ftp://a:***@c"]}
    }


def test_a_stream_is_masked_for_those_that_already_hold_it():
    handler = logging.StreamHandler(stream := io.StringIO())
    redaction.redact_stream(stream)
    handler.handle(logging.makeLogRecord({"msg": "ftp://a:b@c"}))
    print("ftp://a:b@c", file=stream)
    assert stream.getvalue() == "ftp://a:***@c\n" * 2


def test_a_log_keeps_its_other_bytes(tmp_path):
    (log := tmp_path / "a.log").write_bytes(b"\xff\r\nftp://a:b@c\rend")
    redaction.redact_file(log)
    assert log.read_bytes() == b"\xff\r\nftp://a:***@c\rend"
    assert list(tmp_path.iterdir()) == [log]


def test_our_errors_hold_no_secret():
    assert str(ConfigError("Can't read ftp://a:b@c.")) == "Can't read ftp://a:***@c."


def test_hosts_with_other_secrets_have_the_same_config():
    def config(secret, size=1):
        return files.read([], [f"f.token = '{secret}'", f"f.size = {size}"]).comparable()

    assert config("first") == config("second") != config("first", size=2)
