"""Holds lowtide's books against the model provider's bill."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from lowtide.store import keys
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import CUTTING, LINGERS_S, Case, Violation, life_of
from tests.chaos.ledger import read_unanswered
from tests.chaos.provider import CAPPED_TENANTS, DEFAULT_COST, TENANT_BUDGET, Item
from tests.chaos.workload import BILLED


class Books:
    def __init__(self, fleet: Fleet, history: History, cases: list[Case]) -> None:
        self._redis: Any = fleet.store.redis
        self._history, self._items = history, fleet.provider.items
        self._cases = [c for c in cases if c.order.request.options.get("provider") in BILLED]
        self._of_job, self._of_payer = defaultdict(list), defaultdict(list)
        for item in self._items:
            self._of_job[item.name].append(item)
            self._of_payer[item.provider, item.tenant].append(item)

        self._cut = read_unanswered(fleet.folder)
        # Only its success shows that an `llm` job had its answer.
        for case in self._cases:
            if case.order.request.target == "llm" and not case.result:
                self._cut |= {item.call: case.name for item in self._of_job[case.name]}
                self._cut |= {case.name: case.name} if case.admitted_at else {}

        self._rows: Counter[tuple[str, ...]] = Counter()  # by measure, provider and tenant
        for row, amount in self._read(keys.CHARGES + "*").items():
            measure, provider, _, tenant, _ = row.split(" ", 4)
            self._rows[measure, provider, tenant] += amount

    def violations(self) -> Iterator[Violation]:
        for case in self._cases:
            if case.record and case.record.id not in self._history.damaged_ids:
                yield from self._check_job(case, case.record.id)
        yield from self._check_payers()
        yield from self._check_budgets()
        yield from self._check_sums()

    def figures(self) -> dict[str, object]:
        if not self._items:
            return {}
        cost, estimated = (
            _money(sum(n for row, n in self._rows.items() if row[0] == kind and row[1] in BILLED))
            for kind in ("cost", "estimated")
        )
        exact = [case for case in self._cases if self._is_whole(case)]
        errors = [receipt.error for case in self._cases for receipt in case.receipts[-1:]]
        return {
            "billed calls": len(self._items),
            "of them, cut": sum(item.call in self._cut for item in self._items),
            "of them, the guest's": len(self._of_job["guest"]),
            "calls replayed": sum(case.record.replayed for case in self._cases if case.record),
            "the bill": _total(self._items),
            "the books": f"{cost}, of which {estimated} is marked as an estimate",
            "jobs that had to be exact": f"{len(exact)} of {len(self._cases)}",
            "of them, ended before their first permit": sum(map(self._silent_runs, exact)),
            "jobs stopped at a budget": sum("monthly budget" in error for error in errors),
            "jobs stopped at their max_cost": sum("max_cost" in error for error in errors),
            "jobs refused once their lease was lost": sum("is over" in error for error in errors),
            "the fullest budget": f"{max(map(_total, self._capped().values()), default=0)} "
            f"of {TENANT_BUDGET}",
        }

    def _check_job(self, case: Case, job_id: str) -> Iterator[Violation]:
        if not (receipt := case.record and case.record.receipt):
            return
        items, cost = self._of_job[case.name], receipt.cost or Decimal(0)
        estimated = _money(self._redis.hget(f"rq:job:{job_id}", "lt_estimated"))
        said = f"{cost} ({estimated} estimated) for {receipt.calls} calls"
        runs = [run.describe() for run in case.runs]
        detail = f"{said}, but billed {_total(items)} for {len(items)}; runs {runs}"
        if not cost - estimated <= _total(items) <= cost:
            yield case.violates("charged against the bill", detail)
        elif self._is_whole(case) and estimated > DEFAULT_COST * self._silent_runs(case):
            yield case.violates("estimated, though no call was cut", detail)
        if self._is_whole(case) and receipt.calls < len(items):
            yield case.violates("calls not counted", detail)
        if estimated and receipt.cost_basis != "estimate":
            yield case.violates("estimate not marked", f"{said}, as {receipt.cost_basis}")
        is_refused = receipt.state == "failed" and any(line.event == "fail" for line in case.lines)
        is_explained = (
            "at a cap" in receipt.error
            or _was_given_up(case)
            or ("too many calls" in receipt.error and self._could_not_call(case))
        )
        if is_refused and not is_explained and case.order.request.target not in ("llm", "agent"):
            yield case.violates("refused without a cause", receipt.error)
        max_cost = case.order.request.options.get("max_cost")
        if max_cost and _total(items) > Decimal(str(max_cost)):
            yield case.violates("over its max_cost", detail)

    def _is_whole(self, case: Case) -> bool:
        """Whether no call was cut, and whoever ran the job lived to say what it used."""
        if not case.record or case.record.id in self._history.damaged_ids:
            return False
        if case.name in self._cut.values():
            return False
        fields = self._redis.hkeys(f"rq:job:{case.record.id}")
        awaits_a_word = any(field.startswith(b"lt_charge:") for field in fields)
        lives = {life_of(run.worker or "") for run in case.runs}
        return not awaits_a_word or lives.isdisjoint(self._history.killed_at)

    def _silent_runs(self, case: Case) -> int:
        """How many of the job's runs were ended before their first permit.

        Without the meter, lowtide cannot know that such a run paid nobody, so it charges the
        estimate of "a job that said nothing" (docs/policy.md). One that is put back is free.
        """
        if case.order.request.options.get("provider") != "direct":
            return 0
        paying = {item.call.partition(".")[0] for item in self._of_job[case.name]}
        return max(0, sum(run.state != "put_back" for run in case.runs) - len(paying))

    def _could_not_call(self, case: Case) -> bool:
        """A host that cannot reach the provider may fail calls as fast as the job makes them."""
        run = case.runs[-1]
        since, until = max(case.admitted_at) - LINGERS_S, run.at.timestamp()
        return self._history.struck(CUTTING, life_of(run.worker or ""), since, until)

    def _check_payers(self) -> Iterator[Violation]:
        """These include the guest, and jobs whose records were damaged."""
        booked = {row[1:] for row in self._rows if row[1] in BILLED}
        for payer in sorted(booked | self._of_payer.keys()):
            cost, estimated = (_money(self._rows[kind, *payer]) for kind in ("cost", "estimated"))
            if not cost - estimated <= (bill := _total(self._of_payer[payer])) <= cost:
                detail = f"{payer}: {cost} ({estimated} estimated), but billed {bill}"
                yield Violation("books against the bill", detail)

    def _check_budgets(self) -> Iterator[Violation]:
        months = len(self._redis.keys(keys.SPENT + "????-??"))
        for tenant, items in self._capped().items():
            booked = _money(sum(self._rows["cost", provider, tenant] for provider in BILLED))
            if max(_total(items), booked) > months * TENANT_BUDGET:
                detail = f"{tenant}: billed {_total(items)}, booked {booked}"
                yield Violation("over the budget", detail)
        for batch in self._history.batches.values():
            items = [item for row in batch.rows for item in self._of_job[row]]
            if batch.budget and _total(items) > batch.budget:
                yield Violation("over a batch's budget", f"{batch.name}: billed {_total(items)}")

    def _check_sums(self) -> Iterator[Violation]:
        rows: Counter[str] = Counter()
        for row, amount in self._rows.items():
            if row[0] == "cost":
                rows.update({f"provider:{row[1]}": amount, f"tenant:{row[2]}": amount})
        for period in ("????-??-??", "????-??"):
            spent = self._read(keys.SPENT + period)
            for scope in sorted(rows.keys() | spent.keys()):
                if rows[scope] != spent[scope]:
                    detail = f"{scope}: rows of {rows[scope]}, but {spent[scope]} spent"
                    yield Violation("usage does not add up", detail)

    def _capped(self) -> dict[str, list[Item]]:
        return {t: [i for p in BILLED for i in self._of_payer[p, t]] for t in CAPPED_TENANTS}

    def _read(self, pattern: str) -> Counter[str]:
        totals: Counter[str] = Counter()
        for key in self._redis.keys(pattern):
            totals.update({name.decode(): int(n) for name, n in self._redis.hgetall(key).items()})
        return totals


def _was_given_up(case: Case) -> bool:
    parked = max((receipt.times_parked for receipt in case.receipts), default=0)
    # An idempotent job's late outcome may come before it is admitted again.
    is_late = case.order.is_idempotent and any("is over" in r.error for r in case.receipts)
    is_unknown = any(receipt.state == "unknown" for receipt in case.receipts)
    return len(case.admitted_at) > 1 + parked or is_unknown or is_late


def _money(micros: bytes | int | None) -> Decimal:
    return Decimal(int(micros or 0)) / 10**6


def _total(items: Iterable[Item]) -> Decimal:
    return sum((item.cost for item in items), Decimal(0))
