"""Patterns in a handler's `env`."""

import json
from contextlib import closing

import pytest

from lowtide.base.errors import UsageError
from lowtide.host.settings import load_settings
from lowtide.host.variables import gather_variables, own_variables
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import apply
from tests.support.executions import Runner, execution

SETTINGS = """
[providers.p]
api = { openai = "http://127.0.0.1:9/v1", key_env = "APP_MODEL_KEY" }
price = { input = 1, output = 1 }
[handlers.show]
kind = "command"
argv = ["env"]
env = ["APP_*", "*_URL", "UNSET_*"]
[handlers.code]
kind = "command"
argv = ["true"]
repo = "~/shop"
publish = ["true"]
publish_env = ["APP_FORGE"]
[web.tokens.ops]
role = "operator"
token_env = "APP_OPERATOR"
[receipts]
notify = "${APP_NOTIFY}"
"""
OWN = ("APP_MODEL_KEY", "APP_FORGE", "APP_OPERATOR", "APP_NOTIFY")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in OWN:
        monkeypatch.setenv(name, f"the-value-of-{name}")
    monkeypatch.setenv("APP_COPY", "Bearer the-value-of-APP_OPERATOR")
    monkeypatch.setenv("APP_ENV", "production")
    monkeypatch.setenv("LOWTIDE_REDIS_URL", "redis://127.0.0.1:9/0")
    monkeypatch.setenv("APP_QUEUE", "redis://127.0.0.1:9/0")

    def load(text=SETTINGS):
        (tmp_path / "lowtide.toml").write_text(text)
        return load_settings()

    return load


@pytest.mark.parametrize("has_file", [True, False])
def test_a_pattern_gives_what_it_matches_but_nothing_of_lowtides(load, store, tmp_path, has_file):
    settings, job = load(), execution()
    apply(store, settings.policy)
    job.claim.policy, own = read_applied(store).policy, own_variables(settings) if has_file else ()
    handler = settings.policy.handlers["show"]
    with closing(Runner(home=tmp_path / "home", own_variables=own)) as runner:
        assert runner.lacks(handler) is None
        lines = json.loads(runner.run(handler, job).result_json).splitlines()
    given = [line for line in lines if line.startswith(("APP_", "LOWTIDE_REDIS"))]
    assert given == ["APP_ENV=production"]


def test_further_names_can_be_withheld(load):
    assert load(f'withheld = ["B"]{SETTINGS}').policy.withheld == (
        "APP_NOTIFY",
        "APP_OPERATOR",
        "B",
    )


def test_a_service_keeps_what_a_pattern_matches(load):
    assert gather_variables(load(), [], {})["APP_ENV"] == "production"


@pytest.mark.parametrize("entry", ["*", "sk-123 456"])
def test_a_bad_entry_is_blamed_on_env(load, entry):
    with pytest.raises(UsageError, match=r"handlers\.f\.env: "):
        load(f'[handlers.f]\nkind = "function"\nfunction = "a.b"\nenv = ["{entry}"]')
