"""`rq worker -w lowtide.Worker`: RQ's worker class, on lowtide's engine."""

import threading
from contextlib import closing, nullcontext
from functools import partial, wraps
from typing import Any

import redis
import rq
from redis.connection import AbstractConnection
from rq.connections import parse_connection
from rq.defaults import DEFAULT_LOGGING_DATE_FORMAT, DEFAULT_LOGGING_FORMAT
from rq.logutils import setup_loghandlers
from rq.worker import DequeueStrategy

from lowtide.base.errors import UsageError
from lowtide.base.names import check_name
from lowtide.host.settings import load_settings
from lowtide.host.worker import make_engine, stopping_on_signals
from lowtide.jobs.stock.fork_server import ForkServer
from lowtide.jobs.stock.horse import run_for
from lowtide.jobs.stock.run import StockOptions
from lowtide.store import Store
from lowtide.store.connection import PATIENCE, REPLICAS_OPTION, pop_replicas
from lowtide.store.transport import RQ_PREFIX


def _let_urls_ask_for_replicas() -> None:
    """`rq worker` imports this class, and then connects by its URL before it makes a worker.

    redis-py would raise a TypeError on our option, so its connections learn to pass over it.
    """
    construct = AbstractConnection.__init__

    @wraps(construct)
    def without_option(*args: Any, **kwargs: Any) -> None:
        kwargs.pop(REPLICAS_OPTION, None)
        construct(*args, **kwargs)

    AbstractConnection.__init__ = without_option  # type: ignore[method-assign]


_let_urls_ask_for_replicas()


class Worker(rq.Worker):
    """Runs one job at a time, as the policy allows. Each of its queues is a provider."""

    def work(
        self,
        burst: bool = False,
        logging_level: str | None = None,
        date_format: str = DEFAULT_LOGGING_DATE_FORMAT,
        log_format: str = DEFAULT_LOGGING_FORMAT,
        max_jobs: int | None = None,
        max_idle_time: int | None = None,
        with_scheduler: bool = False,
        dequeue_strategy: DequeueStrategy = DequeueStrategy.DEFAULT,
    ) -> bool:
        names = [check_name(name, "name for a provider's queue") for name in self.queue_names()]
        self._check_prefixes()
        settings = load_settings()
        setup_loghandlers(logging_level or "INFO", date_format, log_format, name="lowtide")
        setup_loghandlers(logging_level, date_format, log_format)
        self._dequeue_strategy = dequeue_strategy
        with (
            closing(self._fork_server()) as fork_server,
            closing(_store_beside(self.connection)) as store,
        ):
            store.refuse_old_format()
            self.register_birth()  # type: ignore[no-untyped-call]
            stock = StockOptions(
                run_horse=fork_server.run,
                with_scheduler=with_scheduler,
                result_ttl_s=self.default_result_ttl,
                keeps_failures=not self.disable_default_exception_handler,
            )
            engine = make_engine(
                settings, store, providers=names, slots=1, name=self.name, stock=stock
            )
            is_main = threading.current_thread() is threading.main_thread()
            with stopping_on_signals(engine) if is_main else nullcontext():
                count = engine.run(
                    burst=burst,
                    max_jobs=max_jobs,
                    max_idle_s=max_idle_time,
                    order=self._order_after,
                )
        return count > 0

    def _check_prefixes(self) -> None:
        """Its jobs would never be seen, or be taken for entries whose records have gone."""
        used = {self.job_class.redis_job_namespace_prefix}
        used |= {queue.redis_queue_namespace_prefix for queue in self.queues}
        if foreign := used - {f"{RQ_PREFIX}:job:", f"{RQ_PREFIX}:queue:"}:
            raise UsageError(
                f"lowtide cannot serve jobs or queues under the prefix {min(foreign)!r}. "
                "Set RQ_KEY_PREFIX instead, for producers and workers alike."
            )

    def _fork_server(self) -> ForkServer:
        return ForkServer(partial(run_for, self))

    def _order_after(self, served: str) -> list[str]:
        for queue in self.queues:
            if queue.name == served:
                self.reorder_queues(reference_queue=queue)
        return [queue.name for queue in self._ordered_queues]


class SpawnWorker(Worker):
    """Starts a new interpreter for each job, for macOS, whose libraries may crash after a fork."""

    def _fork_server(self) -> ForkServer:
        parts = (type(self), self.job_class, self.queue_class, self.serializer)
        for part in (*parts, self.death_penalty_class, *self._exc_handlers):
            if getattr(part, "__module__", None) == "__main__":
                raise UsageError(f"A new interpreter cannot import {part!r}. Move it to a module.")
        options = {
            "queues": self.queue_names(),
            "name": self.name,
            "serializer": self._serializer_arg,
            "job_class": self.job_class,
            "queue_class": self.queue_class,
            "exception_handlers": self._exc_handlers,
        }
        connection = parse_connection(self.connection)
        horse = partial(_run_anew, type(self), options, self.death_penalty_class, connection)
        return ForkServer(horse, spawns=True)


def _run_anew(
    kind: type[Worker], options: dict[str, Any], death_penalty: Any, connection: Any, *request: Any
) -> Any:
    client_class, connection_class, given = connection
    pool = redis.ConnectionPool(connection_class=connection_class, **given)
    worker = kind(connection=client_class(connection_pool=pool), prepare_for_work=False, **options)
    worker.death_penalty_class = death_penalty
    return run_for(worker, *request)


def _store_beside(connection: redis.Redis) -> Store:
    """A connection of our own: RQ's waits minutes for a reply, which is longer than a lease."""
    _, connection_class, given = parse_connection(connection)
    replicas = pop_replicas(given)
    pool = redis.ConnectionPool(connection_class=connection_class, **given | PATIENCE)
    store = Store(redis.Redis(connection_pool=pool))
    store.replicas = replicas
    return store
