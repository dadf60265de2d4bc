"""The ways to a mock model provider: straight, through the meter, and through LiteLLM's proxy."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import NamedTuple
from urllib.request import urlopen

import psutil

from benchmarks.field import install
from benchmarks.rig import CONTESTANTS, Rig, answers, free_port, running, wait_until
from lowtide import Client

COST_OF_A_CALL = Decimal("0.0015")

# As for jobs, every rule is checked and kept up to date, but none holds a call back.
METERED = """
[providers.model]
api = {{ openai = "{url}", key_env = "BENCH_KEY" }}
price = {{ input = 3, output = 15 }}
default_cost = 0.01
requests_per_minute = 100_000_000
tokens_per_minute = 1_000_000_000
budget = {{ daily = 100_000, monthly = 1_000_000 }}
"""
_LITELLM = """
model_list:
  - model_name: m
    litellm_params:
      model: openai/m
      api_base: {url}
      api_key: {upstream_key}
      input_cost_per_token: 0.000003
      output_cost_per_token: 0.000015
      max_budget: 100000
      budget_duration: 1d
      rpm: 100000000
      tpm: 1000000000
router_settings:
  num_retries: 0
  optional_pre_call_checks: [enforce_model_rate_limits]
general_settings:
  master_key: {key}
"""
# Without these it would fetch lists from the internet as it starts.
_OFFLINE = {"LITELLM_MODE": "PRODUCTION", "LITELLM_TELEMETRY_DISABLED": "true"} | {
    f"LITELLM_LOCAL_{name}": "True"
    for name in (
        *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"),
        *("BLOG_POSTS", "POLICY_TEMPLATES"),
    )
}


class Gateway(NamedTuple):
    name: str
    url: str
    key: str
    process: psutil.Process

    def calls_answered(self) -> int:
        """Only the provider itself can tell."""
        with urlopen(f"{self.url}/answered") as reply:
            return int(reply.read())


@contextmanager
def provider(answer_s: float = 0) -> Iterator[Gateway]:
    port = free_port()
    with running([sys.executable, CONTESTANTS / "provider.py", port, answer_s]) as process:
        wait_until(lambda: answers(port), "the provider", 30)
        yield Gateway("the provider alone", f"http://127.0.0.1:{port}/v1", "unchecked", process)


@contextmanager
def lowtide_meter(rig: Rig, upstream: Gateway) -> Iterator[Gateway]:
    """A worker's meter, with the address and key that it gives to a running job."""
    rig.reset(more=METERED.format(url=upstream.url))
    lent = rig.folder / "lent"
    lent.write_text("")
    with rig.workers(env={"BENCH_KEY": upstream.key}) as worker, Client() as tide:
        tide.submit("work.lend_key", args=[str(lent)], provider="model", tenant="acme")
        url, key = wait_until(lent.read_text, "the job", 30).split()
        yield Gateway("lowtide", url, key, worker)


@contextmanager
def litellm_proxy(rig: Rig, upstream: Gateway) -> Iterator[Gateway]:
    """With those of its budgets and limits that need no Postgres, which it keeps in memory."""
    programs, port, key = install("litellm"), free_port(), f"sk-{secrets.token_hex(16)}"
    path = rig.folder / "litellm.yaml"
    path.write_text(_LITELLM.format(url=upstream.url, upstream_key=upstream.key, key=key))
    command = [programs / "litellm", "--config", path, "--host", "127.0.0.1", "--port", port]
    with running(command, _OFFLINE | {"LITELLM_LOG": "ERROR"}) as process:
        wait_until(lambda: answers(port), "LiteLLM")
        yield Gateway("LiteLLM", f"http://127.0.0.1:{port}/v1", key, process)
