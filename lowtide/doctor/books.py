"""Do Redis's counters agree with the jobs and calls that they count?"""

from collections import defaultdict
from collections.abc import Iterator

from lowtide.base.text import first_few
from lowtide.doctor.finding import Finding
from lowtide.jobs.upkeep.repair import COUNTED_AT_ONCE, check_books
from lowtide.store import Store

_FAULTS = {
    "damaged_reservation": "Jobs whose reservation is unreadable",
    "stale_reservation": "Jobs that hold a slot and are not under way",
    "no_poll": "Remote jobs that would never be polled",
    "no_lease": "Jobs without a lease",
    "missing_call": "Jobs that hold money for a call that is gone",
    "damaged_call": "Calls that are unreadable",
    "call_without_lease": "Calls that belong to no job and have no lease",
    "call_without_batch": "Calls whose provider batch is gone, so that their outcome is unknown",
    "unscheduled_batch": "Calls whose provider batch would never be polled",
    "damaged_batch": "Provider batches whose record is gone",
    "lease_without_call": "Leases of calls that are gone",
    "wrongly_listed": "Jobs that are listed where they no longer belong",
    "no_reservation": "Jobs under way without a reservation, whose outcome is unknown",
    "in_no_lane": "Jobs that wait in no lane",
    "in_no_line": "Lanes that no claim would come to",
    "awaits_nothing": "Jobs that have lost the list of those that they wait for",
}


def check_counters(store: Store, *, repair: bool) -> Iterator[Finding]:
    checked = check_books(store, repair=repair)
    found = defaultdict[str, list[str]](list)
    for stray in checked.strays:
        found[_FAULTS[stray.fault]].append(stray.id)
    for wrong in checked.miscounts:
        found[f"Wrong counts in {wrong.key}"].append(
            f"{wrong.field.strip()} at {wrong.stored:.30} for {wrong.actual}"
        )
    for what, items in found.items():
        if repair:
            yield Finding("counters", "ok", f"Mended. {what}: {first_few(items)}.")
        else:
            fix = "Run `lowtide doctor --repair`. Workers can carry on meanwhile."
            yield Finding("counters", "problem", f"{what}: {first_few(items)}.", fix)
    if checked.too_busy:
        yield Finding(
            "counters",
            "warning",
            f"Not checked: {', '.join(checked.too_busy).replace('_', ' ')}. They count over "
            f"{COUNTED_AT_ONCE:,} records, which kept changing.",
            "Run this again while the fleet is quiet or paused.",
        )
    elif not found:
        yield Finding("counters", "ok", "Each agrees with the jobs and calls.")
