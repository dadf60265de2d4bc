"""The commands that a chat may give. `up` and `dispatch` hand these to their dispatcher."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from lowtide.admission.reasons import CODES, Reason
from lowtide.admission.scope import Scope
from lowtide.base.errors import UsageError
from lowtide.base.text import count_of
from lowtide.base.units import format_money
from lowtide.cli.fleet.report import count_states, report_lines
from lowtide.cli.output import when
from lowtide.dispatcher.receipts import wording
from lowtide.dispatcher.router import chinese
from lowtide.dispatcher.router.commands import Asker, Command, Obey
from lowtide.host.settings import Settings
from lowtide.service import Service
from lowtide.service.caller import Caller
from lowtide.service.report import make_report
from lowtide.store import Store


def chat_commands(settings: Settings, store: Store) -> Obey:
    operator = Service(store, settings.policy)

    def obey(command: Command, asker: Asker) -> str:
        tenant = asker.tenant
        if (
            tenant
            and asker.thread_job
            and command.name in ("why", "cancel")
            and not command.subject
        ):
            tenant = operator.jobs.read(asker.thread_job).tenant  # A route may have chosen another.
        service = operator.acting_for(Caller(asker.sender, tenant, door=asker.channel))
        chat = _Chat(service, command, asker)
        answer: Callable[[], Iterator[str]] = getattr(chat, command.name)
        return "\n".join(answer())

    return obey


@dataclass(frozen=True)
class _Chat:
    """A method for each command, which gives the lines of its answer."""

    service: Service
    command: Command
    asker: Asker

    def status(self) -> Iterator[str]:
        if not self.service.caller.is_operator:
            jobs = self.service.jobs.page({}, limit=None).jobs
            yield self._jobs(Counter(job.state for job in jobs))
            return
        status, _ = self.service.fleet.status()
        workers = len(status.workers)
        yield self._jobs(status.jobs) + self._say(
            f" Workers: {workers}.", f"工作进程：{workers} 个。"
        )
        if needy := status.needs_person:
            yield self._say(
                f"Needs you: {count_of(needy, 'job')}.", f"需要你处理：{needy} 个任务。"
            )
        for pause in status.pauses:
            label, until = self._label(pause.scope), self._until(pause.until)
            yield self._say(f"Paused: {label}{until}.", f"已暂停：{label}{until}。")
        for provider in status.providers:
            if provider.waiting or provider.running:
                name, running, waiting = provider.name, provider.running, provider.waiting
                yield self._say(
                    f"{name}: {running:,} running, {waiting:,} waiting",
                    f"{name}：运行中 {running:,} 个，等待中 {waiting:,} 个",
                )
                yield from map(self._reason, provider.reasons_to_show)

    def why(self) -> Iterator[str]:
        if not (job_id := self.command.subject or self.asker.thread_job):
            yield from self.status()
            return
        answer = self.service.jobs.why(job_id)
        job = answer.job
        needs_you = "（需要你处理）" if job.needs_person else ""
        yield self._say(
            f"Job {job.id}: {wording.outcome(job.receipt) if job.receipt else job.state}",
            f"任务 {job.id}：{chinese.STATES[job.state]}{needs_you}",
        )
        if job.receipt and not self.asker.is_brief:
            yield from wording.explanation(job.receipt)
        yield from map(self._reason, answer.reasons)
        if job.state == "waiting" and not answer.reasons:
            yield self._say(
                "Nothing holds it: it starts when a worker next looks.", "没有阻碍，即将开始。"
            )

    def cancel(self) -> Iterator[str]:
        if not (job_id := self.command.subject or self.asker.thread_job):
            raise UsageError(
                self._say(
                    'This thread has no job. Name one, as in "cancel ID".',
                    "本话题没有任务。请指明任务，如“取消 ID”。",
                )
            )
        job = self.service.jobs.cancel(job_id)
        if self.service.jobs.may_run_on(job):
            yield self._say(
                f"Job {job.id} was asked to stop, but may run to its end.",
                f"已要求任务 {job.id} 停止，但它可能会运行到结束。",
            )
            return
        yield self._say(
            f"Job {job.id} is {'canceled' if job.receipt else 'being stopped'}.",
            f"任务 {job.id} {'已取消' if job.receipt else '正在停止'}。",
        )

    def pause(self) -> Iterator[str]:
        scope = Scope.of(self.command.subject)
        paused = self.service.fleet.pause(scope, "", self.command.time)
        end = when(paused.until, self.service.store.now()) or "it is resumed"
        yield self._say(
            f"Paused {scope.label} until {end}. Running jobs finish.",
            f"已暂停{self._label(scope)}{self._until(paused.until)}。运行中的任务会继续完成。",
        )

    def resume(self) -> Iterator[str]:
        scope, fleet = Scope.of(self.command.subject), self.service.fleet
        pauses = {pause.scope: pause for pause in fleet.status()[0].pauses}
        # A command may have waited long for a dispatcher. This chat's own are obeyed in order.
        own = pauses.pop(scope, None)
        is_from_elsewhere = own and not own.by.endswith(f"({self.asker.channel})")
        if is_from_elsewhere and own and own.since and own.since > self.asker.asked_at:
            raise UsageError(
                self._say(
                    "That pause began after you wrote. Write again to lift it.",
                    "这次暂停晚于你的消息。如需解除，请再发一次。",
                )
            )
        resumed = fleet.resume(scope)
        label, released = self._label(scope), sum(resumed.released.values())
        if resumed.lifted:
            yield self._say(
                f"Resumed {label}, which releases {count_of(released, 'waiting job')}.",
                f"已恢复{label}，放行 {released} 个等待中的任务。",
            )
        else:
            yield self._say(
                f"Nothing to resume: there is no pause on {label} as such.",
                f"无需恢复：没有针对{label}的暂停。",
            )
        if pauses:
            others = ", ".join(map(self._label, pauses))
            yield self._say(f"Still paused: {others}.", f"仍在暂停：{others}。")

    def report(self) -> Iterator[str]:
        made = make_report(self.service, self.command.time, self.service.zone())
        if self.command.in_chinese:
            ended = chinese.counted(made.total.outcomes())
            yield (
                f"{chinese.when(made.since)} 以来结束的任务：{ended}。"
                f"已知花费 {format_money(made.total.cost)}，需要你处理 {len(made.needs_you)} 项。"
            )
        yield from report_lines(made, is_brief=self.asker.is_brief)

    def _reason(self, reason: Reason) -> str:
        detail = CODES[reason.code].for_tenants if self.asker.is_brief else reason.detail
        until, more = self._until(reason.until), "" if self.asker.is_brief else f"（{detail}）"
        return self._say(
            f"  {reason.code}: {detail}{until}", f"  {chinese.REASONS[reason.code]}{until}{more}"
        )

    def _say(self, in_english: str, in_chinese: str) -> str:
        return in_chinese if self.command.in_chinese else in_english

    def _jobs(self, by_state: Mapping[str, int]) -> str:
        return self._say(
            f"Jobs: {count_states(by_state) or 'none'}.", f"任务：{chinese.counted(by_state)}。"
        )

    def _label(self, scope: Scope) -> str:
        return self._say(scope.label, chinese.label(scope))

    def _until(self, end: datetime | None) -> str:
        if not end:
            return ""
        return self._say(
            f", until {when(end, self.service.store.now())}", f"，直到 {chinese.when(end)}"
        )
