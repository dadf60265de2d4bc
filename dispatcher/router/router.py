"""Takes a channel's messages from the inbox to their verdicts and their jobs.

Any number of routers may do so at once, and die at any point: a job's id follows from its message,
and a state is saved only over the one that it was worked out from.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.base.names import DEFAULT
from lowtide.base.text import one_line
from lowtide.dispatcher.router.commander import Commander
from lowtide.dispatcher.router.commands import command_in
from lowtide.dispatcher.router.inbox import EARLIER_IN_THREAD, Entry, Inbox, State, due_key
from lowtide.dispatcher.router.judge import Judge
from lowtide.dispatcher.router.message import Message
from lowtide.dispatcher.router.routing import Turn, job_for
from lowtide.dispatcher.router.settings import (
    BaseChannel,
    Proactive,
    agents_behind,
    why_not_handler,
)
from lowtide.jobs.control.control import withdraw
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query.records import JobRecord, NoSuchJob, fetch_many, fetch_with_result
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.submit.reply import can_go_on, last_reply
from lowtide.store import Store

_IDLE_S = 0.2
_SHORTEST_WAIT, _LONGEST_WAIT = timedelta(seconds=0.2), timedelta(seconds=10)

logger = logging.getLogger(__name__)


@dataclass
class Router:
    store: Store
    enqueuer: Enqueuer
    judge: Judge
    name: str
    channel: BaseChannel
    proactive: Proactive  # The channel's own setting overrules it.
    commander: Commander | None = None

    def __post_init__(self) -> None:
        self._inbox = Inbox(self.store)
        self.queue, self.is_idle = due_key(self.name), False
        self.proactive = self.channel.proactive or self.proactive

    def step(self) -> float:
        """Returns the seconds until the next step."""
        entries = self._inbox.due(self.name)
        self.is_idle = not entries
        for entry in entries:
            self._advance(entry)
        return 0 if entries else _IDLE_S

    def flush(self) -> None:
        """Take every message that is due as far as it can go now."""
        seen = set[str]()
        while entries := [e for e in self._inbox.due(self.name) if e.message.id not in seen]:
            for entry in entries:
                seen.add(entry.message.id)
                self._advance(entry)

    def _advance(self, entry: Entry) -> None:
        message, state = entry.message, entry.state
        ahead: Entry | JobRecord | None = None
        try:
            command = command_in(message, self.channel) if state.verdict == "new" else None
            if command and self.commander:
                self.commander.answer(entry, command)
                return
            if state.verdict != "accepted":
                state = self.judge.judge(message, state, self.channel, self.proactive)
            if state.verdict == "accepted":
                earlier = self._inbox.before(message)
                if ahead := self._what_is_ahead(earlier):
                    state = replace(state, waits_for=f"{_name(ahead)}, {EARLIER_IN_THREAD}")
                else:
                    state = self._start(entry, state, earlier)
        except RedisUnavailable:
            raise
        except Exception as error:  # one odd message must not block all that follow it
            is_expected = isinstance(error, LowtideError)
            problem = one_line(str(error) if is_expected else repr(error), 500)
            if problem != entry.state.waits_for:
                logger.warning(
                    "message %s waits: %s", message.id, problem, exc_info=not is_expected
                )
            state = replace(state, waits_for=problem)

        # A wait that has lasted long is looked at less often, so a backlog costs little.
        since = entry.received_at
        if isinstance(ahead, JobRecord):
            since = max(since, ahead.created_at)
        age = self.store.now() - since if state.is_open else timedelta(0)
        wait = min(max(age / 10, _SHORTEST_WAIT), _LONGEST_WAIT)
        behind = ahead if isinstance(ahead, Entry) else None
        if not self._inbox.save(entry, state, wait=wait, behind=behind) and state.job_id:
            self._yield_to_a_person(message.id, state.job_id)

    def _start(self, entry: Entry, state: State, earlier: list[Entry]) -> State:
        turns = [self._turn(e.message, e.state.job_id) for e in earlier if e.state.job_id]
        request = job_for(entry.message, self.channel, turns)
        assert request.target
        self._check_handler(request.target)
        last = turns[-1][1] if turns else None
        # A message that is routed elsewhere must not see into the last one's session.
        route = request.target, request.options.get("tenant", DEFAULT)
        if last and can_go_on(last) and (last.handler, last.tenant) == route:
            request = job_for(entry.message, self.channel, earlier=[])
            request.replies_to = {"job": last.id, "by": f"{entry.message.sender} ({self.name})"}
        (job,) = self.enqueuer.enqueue([request])
        return replace(state, job_id=job.id, waits_for="")

    def _what_is_ahead(self, earlier: list[Entry]) -> Entry | JobRecord | None:
        may_run = (
            ("new", "scoring", "accepted") if self.proactive == "auto" else ("new", "accepted")
        )
        for entry in reversed(earlier):
            if entry.state.is_open and entry.state.verdict in may_run:
                return entry
        jobs = fetch_many(self.store, [e.state.job_id for e in earlier if e.state.job_id])
        lasts = (last_reply(self.store, job) for job in jobs)
        return next((job for job in lasts if not job.receipt), None)

    def _turn(self, message: Message, job_id: str) -> Turn:
        with suppress(NoSuchJob):
            job, result = fetch_with_result(self.store, job_id)
            if job.reply:
                job, result = fetch_with_result(self.store, last_reply(self.store, job).id)
            return message, job, result
        return message, None, None

    def _check_handler(self, name: str) -> None:
        """Workers run the applied definition, which need not be that of this host's file."""
        if self.channel.trust_agents:
            return
        if not (policy := read_applied(self.store).policy):
            raise UsageError("no policy is applied. Run `lowtide apply`.")
        if problem := why_not_handler(self.channel, name, policy.handlers):
            raise UsageError(f"in the applied policy, {problem} Then run `lowtide apply`.")
        has_password = self.store.redis.connection_pool.connection_kwargs.get("password")
        is_open = not (self.store.socket_path or has_password)
        if is_open and any(a.network for a in agents_behind(name, policy.handlers).values()):
            raise UsageError(
                "Redis listens on TCP without a password, where an agent could reach it. "
                "Give it one, or set trust_agents = true for the channel."
            )

    def _yield_to_a_person(self, message_id: str, job_id: str) -> None:
        """Withdraw the job if a person has rejected its message while it was being stored."""
        while (entry := self._inbox.get(message_id)).state.verdict == "rejected":
            withdraw(self.store, job_id, "its message was overruled")
            if self._inbox.save(entry, replace(entry.state, job_id=job_id)):
                return


def _name(ahead: Entry | JobRecord) -> str:
    return f"message {ahead.message.id}" if isinstance(ahead, Entry) else f"job {ahead.id}"
