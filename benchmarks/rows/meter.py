"""What the meter adds to a model call, and how LiteLLM's proxy compares."""

import asyncio
import json
import resource
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from decimal import Decimal
from itertools import chain
from statistics import median
from typing import Any, NamedTuple

import aiohttp

from benchmarks.figures import Figure, Finding, Target
from benchmarks.gateways import COST_OF_A_CALL, Gateway, litellm_proxy, lowtide_meter, provider
from benchmarks.rig import Rig, wait_until
from benchmarks.rows.footprint import pss_mb
from lowtide.store import keys

_ASK = {"model": "m", "max_tokens": 300, "messages": [{"role": "user", "content": "word " * 200}]}
_PLAIN, _STREAMED = (json.dumps(_ASK | {"stream": flag}).encode() for flag in (False, True))
_SPELL_S = 2.0
_AT_ONCE = 32
_STREAMS = 1000
_PATIENCE_S = 60


class _Speed(NamedTuple):
    latency: Figure
    pace: Figure
    cpu: Figure


def meter(rig: Rig) -> Iterator[Finding]:
    """Model calls through the meter"""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * _STREAMS), hard))
    with provider() as alone, lowtide_meter(rig, alone) as ours:
        speeds = _speeds(rig, alone, ours)
        yield from chain(*speeds)
        added_ms = speeds[1].latency.median - speeds[0].latency.median
        yield Target("added by lowtide", added_ms, "ms", at_most=3)
        size_mb = asyncio.run(_mb_streaming(ours))
        yield Target(f"a worker with {_STREAMS:,} open streams", size_mb, "MB", at_most=250)


def litellm(rig: Rig) -> Iterator[Finding]:
    """The meter beside LiteLLM's proxy"""
    with provider() as alone, lowtide_meter(rig, alone) as ours, litellm_proxy(rig, alone) as peer:
        speeds = _speeds(rig, alone, ours, peer)
        yield from chain(*speeds)
        times = speeds[1].pace.median / speeds[2].pace.median
        yield Target("lowtide against LiteLLM", times, at_least=10)
        yield Figure("LiteLLM, with no call open", "MB", [pss_mb(peer.process)])


def _speeds(rig: Rig, alone: Gateway, ours: Gateway, *peers: Gateway) -> list[_Speed]:
    """Of each, in that order. The processor time of ours includes Redis's."""
    made: Counter[Gateway] = Counter()

    def spell(gateway: Gateway, at_once: int) -> list[float]:
        took_ms = asyncio.run(_call_for_a_spell(gateway, at_once))
        made[gateway] += len(took_ms)
        return took_ms

    def cpu_s(gateway: Gateway) -> float:
        return float(sum(gateway.process.cpu_times()[:2])) + rig.redis_cpu_s() * (gateway is ours)

    gateways = alone, ours, *peers
    for gateway in gateways:
        spell(gateway, _AT_ONCE)  # to warm up
    latency, pace, cpu = (defaultdict[Gateway, list[float]](list) for _ in range(3))
    for gateway in gateways * rig.rounds:
        latency[gateway].append(median(spell(gateway, 1)))
        began, cpu_before_s = time.monotonic(), cpu_s(gateway)
        calls = len(spell(gateway, _AT_ONCE))
        pace[gateway].append(calls / (time.monotonic() - began))
        cpu[gateway].append(1000 * (cpu_s(gateway) - cpu_before_s) / calls)
    wait_until(lambda: _spent(rig) == made[ours] * COST_OF_A_CALL, "every call's charge", 10)
    return [
        _Speed(
            Figure(f"{it.name}: one at a time", "ms", latency[it]),
            Figure(f"{it.name}: {_AT_ONCE} at once", "calls/s", pace[it]),
            Figure(f"{it.name}: processor time for each of those", "ms", cpu[it]),
        )
        for it in gateways
    ]


def _spent(rig: Rig) -> Decimal:
    redis: Any = rig.redis
    months = redis.keys(keys.SPENT + "????-??")
    return Decimal(sum(int(redis.hget(key, "provider:model") or 0) for key in months)) / 10**6


def _session(gateway: Gateway) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        f"{gateway.url}/",
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {gateway.key}", "content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(_PATIENCE_S),
        raise_for_status=True,
    )


async def _call_for_a_spell(gateway: Gateway, at_once: int) -> list[float]:
    """The milliseconds that each call took."""
    took_ms: list[float] = []
    until = time.monotonic() + _SPELL_S

    async def call_in_turn() -> None:
        while (began := time.monotonic()) < until:
            async with session.post("chat/completions", data=_PLAIN) as reply:
                if b"Hello" not in await reply.read():
                    raise RuntimeError(f"{gateway.name} did not pass the reply on.")
            took_ms.append(1000 * (time.monotonic() - began))

    async with _session(gateway) as session:
        await asyncio.gather(*(call_in_turn() for _ in range(at_once)))
    return took_ms


async def _mb_streaming(gateway: Gateway) -> float:
    """Measured once all are open, and each has passed on three events."""
    opening = asyncio.Semaphore(_AT_ONCE)

    async def open_stream() -> None:
        async with opening:
            request = session.post("chat/completions", data=_STREAMED)
            reply = await streams.enter_async_context(request)
        for _ in range(3):
            if b"Hello" not in await reply.content.readuntil(b"\n\n"):
                raise RuntimeError(f"{gateway.name} did not pass the stream on.")

    async with _session(gateway) as session, AsyncExitStack() as streams:
        await asyncio.gather(*(open_stream() for _ in range(_STREAMS)))
        return pss_mb(gateway.process)
