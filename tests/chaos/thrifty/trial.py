"""Rows and functions at two providers, through provider batches, journals and ordered pools."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from itertools import cycle, product
from pathlib import Path
from random import Random

from lowtide.jobs.query.records import fetch_with_result
from lowtide.store import keys
from tests.chaos.faults import ALONE, ANYWHERE, CHANGES
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import Judge, Violation
from tests.chaos.leftovers import ask_doctor, leftovers
from tests.chaos.processes import Stuck, wait_for
from tests.chaos.run import Run
from tests.chaos.servers import Alone
from tests.chaos.storm import Storm
from tests.chaos.thrifty import money
from tests.chaos.thrifty.customer import FIRST, FIRST_BUDGET, POOL, SECOND, Customer
from tests.chaos.thrifty.fallback import Troubles, check_move, count_moves
from tests.chaos.thrifty.judge import check_job, count_journal_use
from tests.chaos.thrifty.story import Story, read_talks
from tests.chaos.thrifty.vendor import Vendor
from tests.chaos.trial import UNENDED, Findings, beside, running_fleet, wait_for_a_sweep

# Those that are left out strike only what this trial does not have.
_NEEDLESS = {*CHANGES, "peak", "kill guest", "freeze guest long"}
_FAULTS = [kind for kind in (*ANYWHERE, *ALONE) if kind not in _NEEDLESS]
_FAULTS += ["pause first", "outage of first", "first out of credit"]

_MEMBER = """
[providers.{name}]
api = {api}
# With these, no estimate has a fraction of a millionth that another tier would be credited.
price = {{ input = 3, cache_write = 3, long_cache_write = 3, output = 15 }}
default_cost = 0.0005
budget = {{ daily = {budget} }}
tiers = {{ batch = 0.5, margin = "6s" }}
[handlers.row_{name}]
kind = "llm"
provider = "{name}"
model = "m"
max_tokens = 64
[handlers.talk_{name}]
kind = "function"
function = "conversation.converse"
provider = "{name}"
passes_api = true
"""
_POOL = f"""
[handlers.{{work}}_{POOL}]
kind = "pool"
members = ["{{work}}_{FIRST}", "{{work}}_{SECOND}"]
strategy = "ordered"
"""
# What the first provider may spend in each round. What is left over runs out in the third.
_ROOMS = [Decimal("0.05"), Decimal("0.005"), Decimal("0.005")]
_SHORT_FAULTS, _PATIENCE_ROUNDS = 50, 8
_MUST_HAPPEN = ["replays", "parkings", "moves"]
_MUST_HAPPEN += [f"provider batches at {name}" for name in (FIRST, SECOND)]


def thrifty(run: Run) -> Findings:
    """Provider batches, journals and fallbacks, under mixed faults up to the number of --faults."""

    def is_over(trial: Trial) -> bool:
        if len(trial.history.strikes) < (_SHORT_FAULTS if run.is_short else run.faults):
            return False
        happened = trial.happened(trial.stories())
        return all(happened[it] for it in _MUST_HAPPEN) or trial.rounds >= _PATIENCE_ROUNDS

    return run_thrifty(run, _FAULTS, until=is_over, is_hasty=run.is_short)


def run_thrifty(
    run: Run, faults: list[str], *, until: Callable[["Trial"], bool], is_hasty: bool
) -> Findings:
    with ExitStack() as stack:
        host = run.network.hub.address
        vendors = [
            stack.enter_context(Vendor(name, sdk, host, Random(f"{name} {run.seed}")))
            for name, sdk in [(FIRST, "openai"), (SECOND, "anthropic")]
        ]
        _set_up(run.folder, vendors)
        fleet = stack.enter_context(running_fleet(run.network, run.folder, Alone))
        trial, violations = Trial(run.seed, fleet, vendors, is_hasty=is_hasty), []
        try:
            with beside(trial.history.watch_for_stalls):
                trial.strike(faults, until)
                trial.calm_down()
        except Stuck as error:
            violations.append(Violation("stuck", str(error)))
        (run.folder / "faults.log").write_text("".join(f"{s}\n" for s in trial.history.strikes))
        fleet.stop(fleet.members)
        stories = trial.stories()
        findings = Findings(trial.figures(stories), [*violations, *trial.violations(stories)])
        findings.count(trial.happened(stories), _MUST_HAPPEN)
        return findings


def _set_up(folder: Path, vendors: list[Vendor]) -> None:
    shutil.copy(Path(__file__).with_name("conversation.py"), folder)
    with (folder / "lowtide.toml").open("a") as settings:
        for vendor in vendors:
            api = vendor.api(vendor.sdk).replace("BATCH_KEY", "REAL_KEY")
            budget = FIRST_BUDGET if vendor.name == FIRST else 1000
            settings.write(_MEMBER.format(name=vendor.name, api=api, budget=budget))
        settings.writelines(_POOL.format(work=work) for work in ("row", "talk"))


class Trial:
    def __init__(self, seed: int, fleet: Fleet, vendors: list[Vendor], *, is_hasty: bool) -> None:
        self.fleet, self.vendors, self.history, self.rounds = fleet, vendors, History(), 0
        random = Random(f"jobs {seed}")
        self.customer = Customer(fleet, self.history, random, is_hasty=is_hasty)
        self._troubles = Troubles(fleet.store, vendors[0])
        self._storm = Storm(fleet, self.history, Random(f"faults {seed}"))
        self._storm.faults |= self._troubles.faults

    def strike(self, faults: list[str], until: Callable[["Trial"], bool]) -> None:
        with beside(self.customer.work):
            for room in cycle(_ROOMS):
                self._storm.mixed(faults)
                self._troubles.resume()  # A frozen worker places its hold late.
                self.rounds += 1
                if until(self):
                    return
                self.customer.top_up(room)

    def calm_down(self) -> None:
        fleet, redis = self.fleet, self.fleet.store.redis
        for vendor in self.vendors:
            vendor.is_kind = True
        self._storm.lift_pauses()
        self.customer.top_up(Decimal(1000))
        fleet.stop(fleet.dispatchers)

        def is_calm() -> bool:
            self._troubles.resume()
            open_keys = (*UNENDED, keys.CALL_LEASES, keys.PROVIDER_BATCHES)
            has_no_ghost = redis.hlen("lowtide:workers") == len(fleet.workers)
            return self.customer.look_in() and not redis.exists(*open_keys) and has_no_ghost

        wait_for(is_calm, "every job to succeed", 150)
        wait_for_a_sweep(fleet)

    def stories(self) -> list[Story]:
        bought = defaultdict(list)
        purchases = (purchase for vendor in self.vendors for purchase in list(vendor.purchases))
        for purchase in sorted(purchases, key=lambda it: it.sent_at):
            bought[purchase.name].append(purchase)
        # The customer may be adding orders meanwhile.
        acts, history = self.customer.acts, replace(self.history, orders=self.history.orders.copy())
        return [
            Story(case, read_talks(case.lines), bought[case.name], acts[case.name], history)
            for case in Judge(self.fleet, history).cases
            if case.name in history.orders
        ]

    def violations(self, stories: list[Story]) -> Iterator[Violation]:
        fleet, history, first = self.fleet, self.history, self.vendors[0]
        shut_times = self._troubles.shut_times(history) + self.customer.lean_times
        for story in stories:
            job = story.case.record
            is_damaged = story.case.order.id in history.damaged_ids
            if not (job and story.case.receipts and (job.state == "succeeded" or is_damaged)):
                yield story.violates("lost", f"it is {job and (job.state, job.last_error)}")
            elif not is_damaged:
                yield from check_job(story, fetch_with_result(fleet.store, job.id)[1])
                yield from check_move(story, first, shut_times)
                yield from money.check_cost(story)
        books = money.read_books(fleet)
        for vendor in self.vendors:
            yield from money.check_vendor(vendor, books, history)
        yield from money.check_budget(fleet, first, self.customer.budgets)
        yield from leftovers(fleet, history)
        yield from ask_doctor(fleet, history)

    def happened(self, stories: list[Story]) -> Counter[str]:
        happened = Counter[str]()
        for story in stories:
            happened += count_journal_use(story) + count_moves(story)
        for vendor in self.vendors:
            happened[f"provider batches at {vendor.name}"] = len(vendor.created)
            for batch in vendor.created:
                happened["provider batches canceled"] += batch.state == "cancelled"
                happened["creates without a reply"] += batch.fate.create == "lost"
        return happened

    def figures(self, stories: list[Story]) -> dict[str, object]:
        kinds = Counter(strike.kind for strike in self.history.strikes)
        again = Counter(story.why_again(*pair) for story in stories for pair in story.repeats())
        figures: dict[str, object] = {
            "faults": kinds.total(),
            "kinds": dict(kinds),
            "jobs": len(stories),
            "asked for": Counter(act.kind for story in stories for act in story.acts),
            "answers bought": Counter(it.tier for story in stories for it in story.purchases),
            "of them, again as the manual allows": {f"({it})": n for it, n in again.items() if it},
        }
        books = money.read_books(self.fleet)
        for vendor, tier in product(self.vendors, money.TIERS):
            said = "booked {} ({} estimated), billed {}"
            figures[f"{vendor.name}, {tier}"] = said.format(*money.compare(books, vendor, tier))
        return figures
