import re
import tomllib

import pytest

from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service.money_warnings import money_warnings
from tests.support import ROOT

BUDGET, PRICE = "budget = { daily = 5 }\n", "price = { input = 1, output = 2 }\n"
API, ANTHROPIC = 'api = "deepseek"\n', 'api = "anthropic"\n'
AGENT = '[handlers.a]\nkind = "agent"\nagent = "dsh"\nprovider = "p"\n'
REMOTE = '[handlers.r]\nkind = "remote"\nremote = "a.B"\nprovider = "p"\n'
CAP, RATE = "max_cost = 1\n", "requests_per_minute = 9\n"


def warnings(settings):
    return [str(w) for w in money_warnings(FleetPolicy.model_validate(tomllib.loads(settings)))]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (AGENT, []),
        (BUDGET, ["its budget counts only estimates"]),
        ("budget = { monthly = 0 }", ["its budget counts only estimates"]),
        ("[tenants.t]\n" + BUDGET, ["a tenant's budget counts only estimates"]),
        (AGENT + CAP, ["`max_cost` of handler a stops only jobs that report"]),
        (API + AGENT, []),
        (API + BUDGET + AGENT, ["refuses every call under its budget"]),
        (API + AGENT + CAP, ["refuses every call under the `max_cost` of handler a"]),
        (API + BUDGET + "[providers.p.models.m]\n" + PRICE, []),
        (API + BUDGET + PRICE + RATE + AGENT, []),
        (BUDGET + PRICE + AGENT + REMOTE, []),
        (API + AGENT.replace('provider = "p"', ""), ["handler a: It needs DEEPSEEK_API_KEY"]),
        (ANTHROPIC + PRICE, []),
        (RATE, ["provider p: Only permits obey"]),
        ("[providers.p.models.m]\n" + RATE, ["provider p: Only permits obey"]),
        ("[tenants.t]\n" + RATE, ["tenant t: Only permits obey"]),
        (API + "[tenants.t]\n" + RATE, []),
    ],
)
def test_a_limit_that_would_not_hold_is_warned_of(settings, expected):
    found = warnings(f"[providers.p]\n{settings}")
    assert len(found) == len(expected), found
    assert all(words in warning for words, warning in zip(expected, found, strict=True)), found


def test_apply_and_doctor_say_the_same_and_doctor_looks_for_the_key(project):
    api = 'api = { openai = "http://127.0.0.1:9", key_env = "P_KEY" }\n'
    settings = f"[providers.p]\n{api}{BUDGET}"
    project.write("lowtide.toml", settings)
    (expected,) = warnings(settings)
    assert project.run("apply").stderr == f"Warning: {expected}\n"

    def findings(status):
        found = project.json("doctor", status=status)
        return [(f["level"], f["detail"]) for f in found if f["check"] == "provider p"]

    (_, warned), (level, detail) = findings(1)
    assert warned in expected and level == "problem" and "lacks P_KEY" in detail
    project.env["P_KEY"] = "secret"
    assert findings(0)[1] == ("ok", "P_KEY is set.")


def test_the_readmes_settings_measure_real_money():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    sheet, night = re.findall(r"(?s)```toml\n(.*?)(?:\[sources|```)", readme)
    assert "budget" in night and warnings(sheet) == warnings(night) == []
