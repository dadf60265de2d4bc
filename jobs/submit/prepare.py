"""Checking a request against the policy, and putting it in the form that is stored."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypeGuard

from lowtide.admission.prices import cost_of
from lowtide.admission.tiers import choose_way
from lowtide.base.errors import UsageError, did_you_mean, quoted
from lowtide.base.names import DEFAULT, check_name, dotted_path
from lowtide.base.units import (
    format_money,
    from_micros,
    parse_duration,
    parse_moment,
    to_micros,
    to_ms,
)
from lowtide.jobs.model import payload
from lowtide.jobs.model.request import (
    JobRequest,
    Options,
    check_length_ms,
    check_whole,
    ids_of,
    option_in_force,
    store_options,
)
from lowtide.jobs.model.title import title_of
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import BaseHandler
from lowtide.jobs.submit.repo import choose_repo
from lowtide.jobs.submit.tenant_budgets import TenantBudgets
from lowtide.store import present

LONGEST_KEY = 1000

_TIMES = {"delay", "at", "by", "deadline"}


class Prepared(NamedTuple):
    wanted: dict[str, Any]  # as enqueue.lua takes it
    payload: bytes
    tokens: int = 0  # as estimated
    supposes_short_answer: bool = False  # whether its estimate does


class Preparer:
    """Knows the handlers and providers of the applied policy, and of the local file too."""

    def __init__(self, applied: FleetPolicy | None, local: FleetPolicy | None) -> None:
        policies = [policy for policy in (local, applied) if policy]
        self._policy = policies[-1] if policies else FleetPolicy()
        self._providers = {n: p.provider(n) for p in policies for n in p.provider_names}
        # With nothing to check against, a job is accepted, and waits for a policy.
        self._knows_providers = bool(applied or (local and local.providers))
        self._is_applied = applied is not None
        self._no_handler = BaseHandler()
        self.handlers = {n: h for policy in policies for n, h in policy.handlers.items()}

    def prepare(
        self,
        request: JobRequest,
        member: str | None,
        budget: Decimal | None,
        tenants: TenantBudgets,
        now: Callable[[], datetime],
    ) -> Prepared:
        """`member` is the handler that a pool has picked for the job, and `budget` its batch's."""
        name = member or request.target
        handler = self.handlers.get(name) if isinstance(name, str) else None
        function, args = self._call(request, is_handler=handler is not None)
        if handler and handler.is_model_call and not args:
            raise UsageError(f"Handler {name} calls a model, so the job needs a text to send.")
        data = payload.encode(function, args, request.kwargs)
        defaults: BaseHandler = handler or self._no_handler

        options = request.options
        provider = self._check_provider(options.get("provider", defaults.provider))
        account = check_name(options.get("account", defaults.account or DEFAULT), "account")
        tenant = check_name(options.get("tenant", DEFAULT), "tenant")
        priority = check_whole("priority", options["priority"]) if "priority" in options else 0
        fields = present(store_options(options))
        choose_repo(defaults, fields.get("lt_repo"))
        estimate = option_in_force("cost", fields, defaults)
        by_price = None
        if estimate is None and handler and handler.is_model_call:
            estimate = by_price = self._estimate(handler, provider, str(args[0]))
            fields |= present({"lt_cost": None if estimate is None else to_micros(estimate)})
        estimate = self._check_budgets(provider, tenant, estimate, budget, tenants)
        if "batch" in options:
            check_name(options["batch"], "batch")
        timeout: timedelta = option_in_force("timeout", fields, defaults)

        fields["description"] = title_of(request)
        fields["timeout"] = math.ceil(timeout.total_seconds())
        if handler:
            fields["lt_handler"] = name
            # Without these, the job follows its handler to another provider or account.
            if provider != handler.provider:
                fields["lt_own_provider"] = 1
            if account != (handler.account or DEFAULT):
                fields["lt_own_account"] = 1
        if member:
            fields["lt_pool"] = request.target
        if request.serial is not None:
            fields["lt_serial"] = _digest(request.serial)
        if request.origin:
            fields["lt_origin"] = json.dumps(dict(request.origin), separators=(",", ":"))
        if request.builds_on:
            fields["lt_builds_on"] = json.dumps(request.builds_on, separators=(",", ":"))
        if "after" in options and (after := ids_of(options["after"])):
            fields |= {"lt_deferred": 1, "dependency_id": after[0]}
            fields["dependency_ids"] = json.dumps(after, separators=(",", ":"))
        peak = ".peak" if options.get("allow_peak") else ""
        wanted = _wanted(request, f"{provider}.{account}.{tenant}.{priority}{peak}", estimate)
        is_function = handler.is_function if handler else not request.argv
        if request.offered and is_function:
            fields["lt_row"] = _encode_row({"columns": request.offered})
        if "key" in options:
            # "myapp:ocr" and "myapp.ocr" are one function, so they share their keys.
            scope = request.target if handler or request.argv is not None else function
            fields["lt_key"] = _digest([tenant, scope, _check_key(options["key"])])
            fields["lt_given_key"] = options["key"]
            # A reply's text may include a summary of the job before it, which differs when the
            # reply is sent again. So only the person's own words count.
            said = (request.replies_to or {}).get("said", list(args))
            wanted["fingerprint"] = _digest([said, dict(request.kwargs)])
        if defaults.by:
            options = {"by": defaults.by, **options}
        if not _TIMES.isdisjoint(options):
            self._add_times(options, timeout, wanted, fields, now)
        if estimate and handler and "lt_by" in fields:
            left = timedelta(milliseconds=fields["lt_by"] - _due_ms(wanted, now()))
            if share := self._share(handler, provider, left):
                wanted["expected"] = to_micros(estimate * share)
        wanted["fields"] = fields
        tokens = option_in_force("tokens", fields, defaults) or 0
        return Prepared(wanted, data, tokens, by_price is not None)

    def _call(self, request: JobRequest, *, is_handler: bool) -> tuple[str, Any]:
        if request.argv is not None:
            return payload.COMMAND, _check_argv(request.argv)
        if is_handler:
            return payload.HANDLER, request.args
        target = request.target
        if not isinstance(target, str) or not target:
            raise UsageError("Say what to run: a handler's name, a function or a command.")
        if "." not in target and ":" not in target:
            hint = did_you_mean(target, self.handlers)
            if shutil.which(target):
                hint += f" To run the program, put `--` before it: `lowtide add -- {target} ...`."
            raise UsageError(f"There is no handler {target!r:.80}. {hint}")
        path = dotted_path(target)
        if not path or path.startswith(("__main__.", payload.COMMAND, payload.HANDLER)):
            raise UsageError(
                f"A worker cannot import {target!r:.80}. Name a function at the top of a module, "
                'like "myapp.ocr", or put a command after `--`.'
            )
        return path, request.args

    def _check_provider(self, given: str | None) -> str:
        name = check_name(given, "provider")
        if self._knows_providers and name not in self._providers:
            raise UsageError(
                f"There is no provider {name!r}. {did_you_mean(name, self._providers)}"
            )
        return name

    def _estimate(self, handler: BaseHandler, provider: str, text: str) -> Decimal | None:
        """By its model's price, where the settings give it no estimate."""
        limits, usage = self._providers.get(provider), handler.likely_usage(text)
        if not (limits and usage) or limits.default_cost is not None:
            return None
        cost = cost_of(usage, limits, in_peak=False)
        return cost and from_micros(math.ceil(cost * 1_000_000))

    def _share(self, handler: BaseHandler, provider: str, left: timedelta) -> Decimal | None:
        """Of the standard price, if the job is likely to take a cheaper tier."""
        limits = self._providers.get(provider)
        if not (tiers := limits and limits.tiers_of(handler.called_model)):
            return None
        return tiers.share_of(choose_way(tiers, left, may_batch=handler.is_model_call))

    def _check_budgets(
        self,
        provider: str,
        tenant: str,
        estimate: Decimal | None,
        of_batch: Decimal | None,
        tenants: TenantBudgets,
    ) -> Decimal | None:
        """Returns the estimate that admission will go by."""
        limits = self._providers.get(provider) or self._policy.provider(provider)
        estimate = limits.default_cost if estimate is None else estimate
        budgets = [(f"provider {provider}", limits.budget.smallest), ("its batch", of_batch)]
        if self._is_applied and tenant != DEFAULT and tenant not in self._policy.tenants:
            budgets.append((f"tenant {tenant}", tenants.smallest(tenant)))
        elif self._policy.tenants:
            budgets.append((f"tenant {tenant}", self._policy.tenant(tenant).budget.smallest))
        for whose, limit in budgets:
            if limit is None:
                continue
            if estimate is None:
                raise UsageError(
                    f"The job needs an estimate, since {whose} has a budget. Give it a cost, "
                    "or set the handler's `cost` or the provider's `default_cost`."
                )
            if estimate > limit:
                raise UsageError(
                    f"The job's estimate of {format_money(estimate)} can never fit the budget of "
                    f"{whose}, which is {format_money(limit)}. Lower the one or raise the other."
                )
        return estimate

    def _add_times(
        self,
        options: Options,
        timeout: timedelta,
        wanted: dict[str, Any],
        fields: dict[str, Any],
        now: Callable[[], datetime],
    ) -> None:
        if "delay" in options and "at" in options:
            raise UsageError("Give a delay or a time to start at, not both.")
        if (delay := options.get("delay")) is not None:
            wanted["delay_ms"] = to_ms(parse_duration(delay))
        if (at := options.get("at")) is not None:
            wanted["due_ms"] = self._moment_ms(at, now())
        if (by := options.get("by")) is not None:
            if _is_moment(by):
                fields["lt_by"] = self._moment_ms(by, now())
            else:
                fields["lt_by"] = _due_ms(wanted, now()) + check_length_ms("`by`", by)
            if not options.get("allow_peak"):
                fields["lt_peak_from"] = fields["lt_by"] - to_ms(timeout)
        if (deadline := options.get("deadline")) is None:
            return
        if _is_moment(deadline):
            fields["lt_deadline"] = self._moment_ms(deadline, now())
        else:
            wanted["deadline_in_ms"] = check_length_ms("deadline", deadline)

    def _moment_ms(self, given: str | datetime, now: datetime) -> int:
        return to_ms(parse_moment(given, self._policy.zone, now))


def _due_ms(wanted: dict[str, Any], now: datetime) -> int:
    return int(max(to_ms(now) + wanted.get("delay_ms", 0), wanted.get("due_ms", 0)))


def _is_moment(given: object) -> TypeGuard[str | datetime]:
    """As opposed to a duration."""
    if isinstance(given, str):
        return any(mark in given[1:] for mark in ":-")
    return isinstance(given, datetime)


def _wanted(request: JobRequest, lane: str, estimate: Decimal | None) -> dict[str, Any]:
    wanted: dict[str, Any] = {"lane": lane}
    if request.id:
        wanted |= {"id": check_name(request.id, "job id"), "is_named": True}
    else:
        wanted["id"] = os.urandom(8).hex()
    if request.replies_to is not None:
        wanted["replies_to"] = request.replies_to
    if estimate is not None:
        wanted["estimate"] = to_micros(estimate)
    if request.row:
        wanted["row"] = _encode_row(request.row)
    return wanted


def _check_key(key: Any) -> str:
    if not isinstance(key, str) or not 0 < len(key) <= LONGEST_KEY:
        raise UsageError(f"A key is text of 1 to {LONGEST_KEY} characters, not {quoted(key)}.")
    return key


def _check_argv(argv: Any) -> list[str]:
    if isinstance(argv, str) or not argv or not all(isinstance(word, str) for word in argv):
        raise UsageError('A command is a list of words, like ["echo", "hello"].')
    if not argv[0] or any("\0" in word for word in argv):
        raise UsageError("A command needs a program, and cannot hold a NUL character.")
    return list(argv)


def _encode_row(row: Any) -> str:
    try:
        text = json.dumps(row, separators=(",", ":"), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The row is not JSON: {error}.") from None
    encoded = text.encode(errors="backslashreplace")  # as a payload's lone surrogates
    if len(encoded) > payload.MOST_BYTES:
        raise UsageError(
            f"The row takes {len(encoded):,} bytes, over the limit of 1 MiB. "
            "Leave out its largest column, or put a path or a URL there."
        )
    return encoded.decode()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
