import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.output import Stream


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    values=st.lists(st.text("ab", min_size=4, max_size=6), min_size=1, max_size=3),
    chunks=st.lists(st.text("ab ", max_size=7), max_size=10),
)
def test_no_secret_survives_however_the_output_is_cut(values, chunks):
    secrets = Secrets({f"KEY_{number}": value for number, value in enumerate(values)})
    shown = bytearray()
    stream = Stream(shown.extend, secrets)
    for chunk in chunks:
        stream.write(chunk.encode())
    stream.close()
    assert not any(value in shown.decode() for value in values)
    if not any(value in "".join(chunks) for value in values):
        assert shown.decode() == "".join(chunks)


def test_ordinary_output_is_not_held_back():
    shown = bytearray()
    Stream(shown.extend, Secrets({"KEY": "sk-123456"})).write(b"page 1 of 9\n")
    assert shown == b"page 1 of 9\n"


def test_switches_and_folders_are_not_secrets(tmp_path):
    secrets = Secrets({"DEBUG": "1", "OUT": str(tmp_path), "DB": "postgres://u:p@db"})
    assert secrets.mask(f"1 {tmp_path} postgres://u:p@db") == f"1 {tmp_path} ***"


def test_a_masked_result_is_still_json():
    masked = Secrets({"PIN_KEY": "1234"}).mask_json('{"pin": 1234, "n": 5, "text": "is 1234"}')
    assert json.loads(masked) == {"pin": "***", "n": 5, "text": "is ***"}


@pytest.mark.parametrize(
    "setting",
    [
        *("APP_ENV=production", "AWS_REGION=us-east-1", "S3_BUCKET=acme-uploads"),
        *("APP_DOMAIN=example.com", "MAX_TOKENS=4096", "AUTHOR=Ada Lovelace", "USE_AUTH=true"),
        *("S3_KEY_PREFIX=uploads/", "AUTH_URL=https://login.example.com", "SORT_KEY=name"),
        *("MODEL=claude-sonnet-4-5-20250929", "SHEET_ID=1BxiMVs0XRA5nFMdKvBdBZjgmUUqptlb"),
        "GIT_SHA=" + "c6d383c0" * 5,
    ],
)
def test_a_result_keeps_a_plain_setting(setting):
    name, value = setting.split("=", 1)
    assert Secrets({name: value}).in_results.mask(value) == value


@pytest.mark.parametrize(
    "setting",
    [
        *("API_KEY=hunter22", "PGPASSWORD=hunter", "github_token=hunter", "OPENAI_KEY_2=hunter"),
        *("DATABASE_URL=postgres://u:p@db/x", "DB=Server=db;Password=hunter", "LLM=sk-1234567890"),
        *("SLACK_WEBHOOK_URL=https://hooks.example/abc", "FEED=https://x.example/?token=abcd"),
        *("ODD=aB3dE5gH7jK9mN1pQ3sT5v", "CERT=-----BEGIN PRIVATE KEY-----"),
    ],
)
def test_a_result_loses_a_secret_by_name_or_shape(setting):
    name, value = setting.split("=", 1)
    assert Secrets({name: value}).in_results.mask(value) == "***"


def test_a_providers_key_is_a_secret_unless_it_is_a_placeholder():
    secrets = Secrets({}, ["0123456789abcdef", "ollama"]).in_results
    assert secrets.mask("ollama 0123456789abcdef") == "ollama ***"
