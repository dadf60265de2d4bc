"""Charges as formats 1 and 2 kept them, turned into rows. No amount changes.

No old charge knew its account, so each row has none. Those in jobs' records are converted by
lua/convert_jobs.lua.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lowtide.jobs.query.records import Lane
from lowtide.migrate.fenced import FencedStore
from lowtide.store import keys, present
from lowtide.store.transport import RQ_PREFIX

_USAGE = "lowtide:usage:"

Record = dict[str, Any]


def convert_days(store: FencedStore) -> Iterator[int]:
    """The old keys stay until a later step, so this gives the same rows however often it runs."""
    names = [*store.names(_USAGE + "*"), *store.names(keys.SPENT + "????-??-??")]
    for day in sorted({name.rpartition(":")[2] for name in names}):
        rows, rests = Counter[str](), Counter[str]()
        for scope, amount in _amounts(store, keys.SPENT + day).items():
            rests[scope] = amount
        for field, amount in _amounts(store, _USAGE + day).items():
            measure, provider, tenant, handler, model = field.split(" ", 4)
            rows[f"{measure} {_row(provider, tenant, handler, model)}"] = amount
            if measure == "cost":
                rests.subtract({f"provider:{provider}": amount, f"tenant:{tenant}": amount})
        for provider, tenant, cost in _without_rows(rests):
            rows[f"cost {_row(provider, tenant)}"] += cost
        key = keys.CHARGES + day
        store.write(("HSET", key, row, amount) for row, amount in rows.items() if amount)
        if (left_ms := max(store.redis.pttl(old + day) for old in (keys.SPENT, _USAGE))) > 0:
            store.write([("PEXPIRE", key, left_ms)])
        yield 1


def _amounts(store: FencedStore, key: str) -> dict[str, int]:
    return {field: int(amount) for field, amount in store.fields(key) if field != "opened"}


def _row(provider: str, tenant: str, handler: str = "", model: str = "") -> str:
    return f"{provider}  {tenant} {handler} standard {model}"


def _without_rows(rests: Counter[str]) -> Iterator[tuple[str, str, int]]:
    """Rows for what only the budgets have counted, which is all that format 1 charged."""
    providers, tenants = (
        {s.removeprefix(kind): rest for s, rest in rests.items() if rest and s.startswith(kind)}
        for kind in ("provider:", "tenant:")
    )
    do_agree = sum(providers.values()) == sum(tenants.values())
    if do_agree and len(providers) == 1:
        yield from ((min(providers), tenant, rest) for tenant, rest in tenants.items())
    elif do_agree and len(tenants) == 1:
        yield from ((provider, min(tenants), rest) for provider, rest in providers.items())
    else:
        # Nobody knows who paid whom. The last row keeps the money from counting twice.
        yield from ((provider, "", rest) for provider, rest in providers.items())
        yield from (("", tenant, rest) for tenant, rest in tenants.items())
        yield "", "", -sum(tenants.values())


def convert_what_is_under_way(store: FencedStore) -> Iterator[int]:
    for key, convert in ((keys.RESERVATIONS, _reservation), (keys.CALLS, _call)):
        store.write(
            ("HSET", key, name, new)
            for name, old in store.fields(key)
            if (new := _converted(store, name, old, convert))
        )
        yield store.redis.hlen(key)
    for key in store.names(keys.LOST_CALL + "*"):
        if new := _converted(store, key, store.text(key), _lost_call):
            store.write([("SET", key, new, "XX", "KEEPTTL")])
        yield 1


def _converted(
    store: FencedStore,
    name: str,
    stored: str,
    convert: Callable[[FencedStore, str, Record], Record | None],
) -> str | None:
    """None if it needs no change. A damaged record is left for `lowtide doctor`."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        if new := convert(store, name, json.loads(stored)):
            return json.dumps(present(new), ensure_ascii=False)
    return None


def _reservation(store: FencedStore, job_id: str, old: Record) -> Record | None:
    if "held" in old:
        return None
    lane, demand = Lane.parse(old["lane"]), dict(old["demand"])
    held = {lane.provider: demand["cost"]} if demand.get("cost") else {}
    if (estimate := old.pop("estimate", None)) is not None:
        demand["cost"] = None if estimate is False else estimate
    calls = {
        call_id: {"provider": lane.provider, "bound": bound}
        for call_id, bound in old.get("calls", {}).items()
    }
    charges, paid_calls = {}, old.get("used", {}).get("calls", 0)
    for name, amounts in old.pop("booked", {}).items():
        day, provider, handler, model = name.split(" ", 3)
        row = f"{day} {_row(provider, lane.tenant, handler, model)}"
        charges[row], paid_calls = amounts | {"calls": paid_calls}, 0
    return old | {
        "held": held,
        "demand": present(demand),
        "calls": calls or None,
        "charges": charges or None,
        "handler": old.get("handler") or _of_job(store, job_id, "lt_handler"),
    }


def _call(store: FencedStore, _: str, old: Record) -> Record | None:
    reservation = json.loads(store.text(keys.RESERVATIONS, old["job"])) if "job" in old else {}
    return old | {"handler": reservation["handler"]} if "handler" in reservation else None


def _lost_call(store: FencedStore, _: str, old: Record) -> Record | None:
    if "row" in old:
        return None
    payer = {name: old.get(name) for name in ("day", "provider", "tenant", "handler", "model")}
    corrected = _of_job(store, old.get("job", ""), "lt_corrected")
    return {
        "job": old.get("job"),
        "execution": old.get("execution"),
        "corrected": None if corrected == old.get("execution") else corrected,
        "row": present(payer) | {"account": ""} | old["charged"],
    }


def _of_job(store: FencedStore, job_id: str, field: str) -> str | None:
    return store.text(f"{RQ_PREFIX}:job:{job_id}", field) or None
