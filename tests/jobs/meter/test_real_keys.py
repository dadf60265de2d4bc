"""A metered provider's key reaches no job, whichever provider that job names."""

import json
import os
import tomllib
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lowtide.base.errors import UsageError
from lowtide.jobs.meter import real_keys
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.stray_keys import stray_keys
from lowtide.jobs.stock.fork_server import ForkServer
from lowtide.jobs.stock.run import in_children
from tests.support.executions import Bench, execution

KEY = "sk-0123456789abcdef"
METERED = '[providers.m]\napi = { openai = "http://127.0.0.1:9", key_env = "DEEPSEEK_API_KEY" }\n'


def policy_with(more=""):
    return FleetPolicy.model_validate(tomllib.loads(METERED + more))


def environment(*_):
    return sorted(os.environ.keys() & {"DEEPSEEK_API_KEY", "HEADER", "PLAIN"})


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in {"DEEPSEEK_API_KEY": KEY, "HEADER": f"Bearer {KEY}", "PLAIN": "x"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_job_of_another_provider_does_not_get_it(fleet, store, tmp_path, isolation):
    handler = f'kind = "function"\nfunction = "{__name__}.environment"\nenv = ["HEADER", "PLAIN"]'
    fleet.apply(f"{METERED}[handlers.h]\n{handler}")
    ids = fleet.add_many(2, target="h", provider="default")
    with closing(Bench(store, tmp_path, isolation=isolation)) as bench:
        summaries = [bench.perform(claim)["summary"] for claim in fleet.claim()]
        assert real_keys.read("DEEPSEEK_API_KEY") == KEY
    assert summaries == ['["PLAIN"]'] * len(ids)
    assert os.environ["DEEPSEEK_API_KEY"] == KEY


def test_nor_does_a_stock_job():
    job = execution("id", {})
    job.claim = replace(job.claim, policy=policy_with())
    with closing(ForkServer(environment)) as server:
        assert json.loads(server.run(job).result_json) == ["PLAIN"]

    job.args[1][b"data"] = b"[]"
    children = SimpleNamespace(run=lambda _, launch, **__: launch.environment)
    given = in_children(SimpleNamespace(children=children, directory="."), "", allow_pickle=False)
    assert given(job).keys() & set(environment()) == {"PLAIN"}


@pytest.mark.parametrize(
    ("handler", "fix"),
    [
        ('kind = "agent"\nagent = "dsh"', 'provider = "m"'),
        ('kind = "command"\nargv = ["x"]\nenv = ["DEEPSEEK_API_KEY"]', 'provider = "m"'),
        ('kind = "remote"\nremote = "a.B"\nprovider = "m"\nenv = ["DEEPSEEK_API_KEY"]', "its own"),
        ('kind = "command"\nargv = ["x"]\nprovider = "m"\nenv = ["DEEPSEEK_API_KEY"]', None),
        ('kind = "agent"\nagent = "dsh"\nprovider = "m"', None),
        ('kind = "agent"\nagent = "claude"', None),
    ],
)
def test_a_handler_that_counts_on_it_is_told_what_to_do(handler, fix):
    policy = policy_with(f"[handlers.h]\n{handler}")
    found = [fix in told for _, _, told in stray_keys(policy, policy.handlers)]
    assert found == ([True] if fix else [])


def test_apply_refuses_such_a_handler_and_a_moved_job_does_not_start(
    fleet, store, tmp_path, monkeypatch
):
    (tmp_path / "dsh").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    agent = '[handlers.h]\nkind = "agent"\nagent = "dsh"\n'
    with pytest.raises(UsageError, match='Give it provider = "m"'):
        fleet.apply(METERED + agent)

    fleet.apply(f'{METERED}{agent}provider = "m"')
    fleet.add(target="h", args=["Tidy up"], provider="default")
    with closing(Bench(store, tmp_path)) as bench:
        settlement = bench.perform(*fleet.claim())
    assert (settlement["state"], settlement["cost"]) == ("failed", 0)
    assert "no job gets the key of metered m" in settlement["error"]
