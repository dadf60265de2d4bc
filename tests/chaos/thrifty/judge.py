"""Holds each job's runs and answers against the bill, the ledger and the policy."""

from collections import Counter
from collections.abc import Iterator
from math import inf
from typing import Any

from tests.chaos.judge import CUTTING, LINGERS_S, Violation, life_of
from tests.chaos.thrifty.story import Story, Talk
from tests.chaos.thrifty.vendor import Purchase


def check_job(story: Story, result: Any) -> Iterator[Violation]:
    yield from _check_result(story, result)
    yield from _check_receipts(story)
    yield from _check_runs(story)
    yield from _check_admissions(story)
    for earlier, again in story.repeats():
        if not story.why_again(earlier, again):
            yield story.violates("paid twice", f"{earlier.answer}, and then {again.answer}")
    for talk in story.talks:
        yield from _check_answers(story, talk)


def count_journal_use(story: Story) -> Counter[str]:
    """A batch's answer reaches its function through the journal, which at first is no replay."""
    got = Counter(line.note for talk in story.talks for line in talk.answers)
    happened = Counter(replays=got.total() - len(got))
    for talk in story.talks if story.case.order.is_idempotent else ():
        if talk.end == "batch" or (talk.answers and talk.end in ("hold", "budget")):
            happened.update(["parkings", f"parkings at a {talk.end}"])
    return happened


def _check_result(story: Story, result: Any) -> Iterator[Violation]:
    if story.is_row:
        bought = next((it for it in story.purchases if it.answer == result and not it.flaw), None)
        if not bought:
            yield story.violates("not its own answer", f"its result is {result!r}")
        elif _is_forgotten(story, bought, inf):
            yield story.violates("replayed after retry --fresh", result)
    elif result not in ([it.note for it in t.answers] for t in story.talks if t.end == "done"):
        yield story.violates("succeeded against the ledger", f"its result is {result!r}")


def _check_answers(story: Story, talk: Talk) -> Iterator[Violation]:
    bought = {purchase.answer: purchase for purchase in story.purchases}
    for step, line in enumerate(talk.answers):
        it = bought.get(line.note)
        if not it or (it.prompt, it.provider) != (f"{story.case.name} {step}", talk.provider):
            yield story.violates("not its own answer", f"{line.note} for step {step}")
        elif _is_forgotten(story, it, talk.began):
            yield story.violates("replayed after retry --fresh", it.answer)
        elif any(
            f"cannot use {it.answer}." in (run.error or "") and run.at.timestamp() < talk.began
            for run in story.case.runs
            if run.state == "failed" and run not in story.lost_runs
        ):
            yield story.violates("replayed the answer that failed it", it.answer)


def _is_forgotten(story: Story, purchase: Purchase, by: float) -> bool:
    fresh = (act for act in story.acts if act.kind == "fresh")
    return any(purchase.sent_at < act.asked_at and act.done_at < by for act in fresh)


def _check_receipts(story: Story) -> Iterator[Violation]:
    """Its customer retries it until it succeeds, so each earlier end must have had a cause."""
    for receipt in story.case.receipts:
        until, error = receipt.ended_at.timestamp() + 0.001, receipt.error  # It has whole ms.
        # By its start, since an outcome that comes late moves a run's end.
        runs = [r for r in story.case.runs if r.started_at and r.started_at.timestamp() <= until]
        runs = runs[-1:]
        since = max((at for at in story.case.admitted_at if at <= until), default=0) - LINGERS_S
        life = life_of(runs[0].worker or "") if runs else ""
        is_struck = story.history.struck({"kill child"}, life, since, until)
        is_struck |= any(run in story.lost_runs for run in runs)
        ends = {talk.end for talk in story.talks if talk.began <= until and talk.ended >= since}
        if story.is_row:
            is_cut = "broke off" in error and story.history.struck(CUTTING, life, since, until)
            has_failed = is_cut or any(it.flaw and it.sent_at < until for it in story.purchases)
        else:
            parks_at = {"hold", "budget"} if story.case.order.is_idempotent else set()
            has_failed = bool(ends - parks_at - {"", "done", "batch"})
        is_borne_out = {
            "succeeded": True,
            "failed": has_failed or is_struck or "turned away" in error,
            "canceled": any(act.kind == "cancel" and act.asked_at < until for act in story.acts),
            "unknown": is_struck and "may or may not be billed" not in error,
        }.get(receipt.state)
        if not is_borne_out:
            yield story.violates(f"{receipt.state} against the ledger", f"at {until:.2f}: {error}")


def _check_runs(story: Story) -> Iterator[Violation]:
    order = story.case.order
    retries = sum(act.kind != "cancel" for act in story.acts)
    most = (1 + retries) * (1 + (order.request.options.get("retries") or 0))
    # A run that is turned away at its first call has done nothing, and is put back.
    if not order.is_idempotent and sum(bool(talk.answers) for talk in story.talks) > most:
        yield story.violates("started twice", "it is not idempotent")
    if len(story.talks) > len(story.case.admitted_at):
        yield story.violates("not admitted", f"{len(story.case.admitted_at)} admissions")
    for first, second in story.overlaps():
        if not story.lost_runs:
            yield story.violates("ran twice at once", f"at {first.provider}, {second.provider}")
    may_wait = order.request.options.get("by") and (story.is_row or order.is_idempotent)
    if not may_wait and any(purchase.tier == "batch" for purchase in story.purchases):
        yield story.violates("batched unasked", "it has no `by`, or is not idempotent")


def _check_admissions(story: Story) -> Iterator[Violation]:
    """Against the pauses of the provider that it really called."""
    tenant = story.case.order.request.options["tenant"]
    starts = [(talk.began, talk.provider) for talk in story.talks]
    if story.is_row:
        starts = [(it.sent_at, it.provider) for it in story.purchases]
    for closure in story.history.closures:
        if closure.tenant not in (None, tenant):
            continue
        is_within = {
            at: closure.began < at < closure.ended - 0.001 for at in story.case.admitted_at
        }
        if not any(is_within.values()):
            continue
        if not closure.provider or any(
            all(is_within.get(at) for at in story.admissions_behind(moment))
            for moment, provider in starts
            if provider == closure.provider
        ):
            yield story.violates("started while closed", str(closure))
    for cancel in (act for act in story.acts if act.kind == "cancel"):
        later = (act for act in story.acts if act.kind != "cancel")
        until = min((act.asked_at for act in later if act.done_at > cancel.asked_at), default=inf)
        if any(cancel.done_at < at < until - 0.001 for at in story.case.admitted_at):
            yield story.violates("started after its cancel", str(cancel))
