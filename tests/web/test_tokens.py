"""`apply` grants and takes away tokens, on servers that are running."""

import httpx
import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.host.settings import load_settings
from lowtide.service import Service
from lowtide.service.applying import apply_policy
from tests.support.scenes import SETTINGS, TOKENS

NEW = "new-0123456789abcdef"
WITHOUT_ACME = "\n".join(line for line in SETTINGS.splitlines() if not line.startswith("acme"))


@pytest.fixture
def apply(web, store, tmp_path):
    def apply(text):
        (file := tmp_path / "lowtide.toml").write_text(text)
        settings = load_settings(file)
        return apply_policy(Service(store, settings.policy), settings.web)

    return apply


@pytest.fixture
def get(web):
    with httpx.Client(base_url=web.url, verify=False) as client:
        yield lambda token, path="/api/v1/jobs": client.get(
            path, headers={"Authorization": f"Bearer {token}"} if token else {}
        )


@pytest.mark.parametrize("was_applied", [False, True])
def test_a_token_that_is_taken_away_stops_at_once(apply, get, server, was_applied):
    if was_applied:
        apply(SETTINGS)
    assert get(TOKENS["acme"]).status_code == 200
    changes, _ = apply(WITHOUT_ACME)
    assert ("- web.tokens.acme" in changes) == was_applied
    assert get(TOKENS["acme"]).status_code == 401
    assert "one of lowtide's tokens" in get(TOKENS["acme"], "/meter/p/openai/models").text
    assert get(TOKENS["globex"]).status_code == 200
    server.kill()
    assert get(TOKENS["acme"]).status_code == 503


def test_a_new_token_and_new_rights_hold_at_once(apply, get, store, monkeypatch):
    monkeypatch.setenv("NEW_TOKEN", NEW)
    entry = 'new = { token_env = "NEW_TOKEN", role = "operator" }'
    assert get(NEW).status_code == 401
    assert "+ web.tokens.new" in apply(SETTINGS + entry)[0]
    assert get(NEW, "/api/v1/status").status_code == 200
    assert not any(NEW.encode() in value for value in store.redis.hvals("lowtide:tokens"))

    monkeypatch.delenv("NEW_TOKEN")
    assert apply(SETTINGS + entry)[0] == []
    apply(SETTINGS + entry.replace('"operator"', '"tenant", handlers = ["echo"]'))
    assert [get(NEW, f"/api/v1/{path}").status_code for path in ("jobs", "status")] == [200, 403]


def test_a_stale_variable_does_not_revive_a_replaced_token(apply, get, monkeypatch):
    apply(SETTINGS)
    for value in (NEW, TOKENS["acme"]):
        monkeypatch.setenv("ACME_TOKEN", value)
        _, warnings = apply(SETTINGS)
        assert [get(token).status_code for token in (NEW, TOKENS["acme"])] == [200, 401]
    assert "was replaced" in warnings[0]


def test_apply_without_the_variable_leaves_the_value_to_the_server(apply, get, monkeypatch):
    monkeypatch.delenv("ACME_TOKEN")
    assert "ACME_TOKEN is not set here" in apply(SETTINGS)[1][0]
    assert get(TOKENS["acme"]).status_code == 200


def test_metrics_name_tenants_only_for_a_token(apply, get, store, server, monkeypatch):
    monkeypatch.setenv("NEW_TOKEN", NEW)
    scraper = 'new = { token_env = "NEW_TOKEN", role = "metrics" }'
    apply(f"{SETTINGS}{scraper}\n[tenants.bolt]\nbudget.daily = 900")
    pause(store, Scope("tenant", "bolt"))
    for token in (None, TOKENS["acme"]):
        text = get(token, "/metrics").text
        assert "lowtide_redis_up 1" in text and "bolt" not in text
    for token in (NEW, TOKENS["ana"]):
        assert 'name="bolt",period="daily",scope="tenant"} 900' in get(token, "/metrics").text
    assert get("wrong-0123456789abcdef", "/metrics").status_code == 401
    assert [get(NEW, path).status_code for path in ("/api/v1/jobs", "/")] == [403, 403]
    server.kill()
    assert "lowtide_redis_up 0" in get(NEW, "/metrics").text
