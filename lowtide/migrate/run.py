"""A whole migration: shut everyone out, do the steps in order, and let the fleet in again."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import redis

from lowtide.base.errors import LowtideError
from lowtide.base.names import current_user
from lowtide.base.text import count_of
from lowtide.host.settings import Settings
from lowtide.jobs.query.records import STATES
from lowtide.migrate import digests, from_1, from_2, money, needs, policy, rows
from lowtide.migrate.fenced import PROGRESS, FencedStore
from lowtide.migrate.ledgers import migrate_list, waiting_lists
from lowtide.migrate.quiet import await_quiet, count_abandoned, name_the_living, signs_of_life
from lowtide.store import Script, Store, keys
from lowtide.store.formats import FORMAT, NeedsMigration

_FINISH = Script("migrate/finish")

# Redis keeps the names of those that are done. A step may rely on all before it being whole.
STEPS: dict[str, Callable[[FencedStore], Iterator[int]]] = {
    "policy": policy.compile_anew,
    "tallies": from_2.rename_tallies,
    "names of keys": from_2.rename_the_rest,
    "days of spending": money.convert_days,
    "reservations and calls": money.convert_what_is_under_way,
    "jobs": from_2.convert_jobs,
    "batches": from_1.count_batches,
    "what jobs need": needs.note_needs,
    "rows": rows.note_likenesses,
    "digests": digests.hand_over,
    "to-do lists": from_1.hold_lists,
    "old keys": from_2.drop_what_is_replaced,
    "lanes": from_2.line_up_lanes,
    "jobs set aside": from_2.line_up_jobs,
}


@dataclass
class Migration:
    store: Store
    settings: Settings
    say: Callable[[str], None]  # takes each sentence for the person
    # Takes the step, how many records it has done, and how many it has to do, if that is known.
    on_progress: Callable[[str, int, int | None], None] = lambda *_: None
    before_changes: Callable[[int], None] = lambda _: None  # takes the format that is stored
    sleep: Callable[[float], None] = time.sleep
    _fenced: FencedStore = field(init=False)

    def __post_init__(self) -> None:
        self._fenced = FencedStore(self.store)

    def run(self, *, dry_run: bool = False) -> bool:
        """Returns whether there was anything to do."""
        with self._fenced.errors():
            found = self._old_format()
            if found and dry_run:
                self._describe(found)
            elif found:
                self._migrate_redis(found)
            lists = waiting_lists(self._fenced)
            if dry_run and found and found < FORMAT:
                lists = [name for name, _ in from_1.old_ledgers(self._fenced)]
            for name in lists:
                if dry_run:
                    self.say(f"The list {name} has to be migrated on its own host.")
                else:
                    self.say(migrate_list(self.store, self.settings, name))
        return bool(found or lists)

    def _old_format(self) -> int | None:
        """None if Redis needs nothing. After a migration that was cut off, the present one."""
        store = self._fenced
        try:
            Store.check_format(store)
        except NeedsMigration:
            return int(stored) if (stored := store.text(keys.FORMAT)).isdecimal() else FORMAT
        # A release that only ever ran stock jobs without a policy wrote no number.
        has_old_keys = not store.text(keys.FORMAT) and store.redis.exists(*from_2.RENAMED)
        return 1 if has_old_keys else None

    def _describe(self, found: int) -> None:
        store = self._fenced
        jobs = count_of(self._job_count(), "job")
        if found == FORMAT:
            self.say(f"Would finish the migration of {jobs} in Redis at {store.address}.")
        else:
            self.say(
                f"Would migrate {jobs} in Redis at {store.address} from format {found} to {FORMAT}."
            )
        if signs_of_life(store):
            self.say(f"First stop what may be alive: {name_the_living(store)}.")
        else:
            self._tell_of_abandoned()
        for note in policy.open_policy(store.text(keys.POLICY, "document")).notes:
            self.say(note)

    def _migrate_redis(self, found: int) -> None:
        store, jobs = self._fenced, self._job_count()
        if found < FORMAT:
            if signs_of_life(store):
                self.say("Waiting to see whether a worker or dispatcher is alive.")
            await_quiet(store, self.sleep)
            self.before_changes(found)
        self._shut_everyone_out(found)
        notes = policy.open_policy(store.text(keys.POLICY, "document")).notes
        server = self._server_id()
        for name, step in STEPS.items():
            if store.redis.hexists(PROGRESS, name):
                continue
            done, total = 0, jobs if step is from_2.convert_jobs else None
            self.on_progress(name, done, total)
            for count in filter(None, step(store)):
                self.on_progress(name, done := done + count, total)
            if self._server_id() != server:  # A scan's cursor means nothing to another server.
                raise LowtideError("Redis restarted or failed over. Run `lowtide migrate` again.")
            store.write([("HSET", PROGRESS, name, "done")])
        store.run(_FINISH, {"progress": PROGRESS, "by": current_user()})
        self.say(f"Migrated {count_of(jobs, 'job')} to storage format {FORMAT}.")
        self._tell_of_abandoned()
        for note in notes:
            self.say(note)

    def _tell_of_abandoned(self) -> None:
        if count := count_abandoned(self._fenced):
            self.say(
                f"Dead workers left {count_of(count, 'job')} that will need a person, unless an "
                "outcome waits on their hosts. See `lowtide list --state unknown` after the start."
            )

    def _shut_everyone_out(self, found: int) -> None:
        """The number shuts out the releases, and the marker this version."""
        with self._fenced.redis.pipeline() as pipeline:
            pipeline.watch(keys.FORMAT, keys.MIGRATION)  # type: ignore[no-untyped-call]
            with suppress(redis.WatchError):
                if self._old_format() == found:
                    pipeline.multi()
                    pipeline.mset({keys.FORMAT: FORMAT, keys.MIGRATION: self._fenced.token})
                    pipeline.execute()
                    return
        raise LowtideError("Another `lowtide migrate` has begun meanwhile.")

    def _job_count(self) -> int:
        return sum(self._fenced.redis.zcard(keys.JOBS + state) for state in STATES)

    def _server_id(self) -> str | None:
        with suppress(redis.exceptions.NoPermissionError):
            return str(cast(Any, self._fenced.redis.info("server"))["run_id"])
        return None
