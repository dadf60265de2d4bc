"""lowtide starts expensive jobs only when the whole fleet may."""

from typing import TYPE_CHECKING

# Type checkers follow these imports. At run time each is made only when its name is first used,
# since every child process imports this package.
if TYPE_CHECKING:
    from lowtide.async_client import AsyncBatch as AsyncBatch
    from lowtide.async_client import AsyncClient as AsyncClient
    from lowtide.async_client import AsyncJob as AsyncJob
    from lowtide.base.errors import LowtideError as LowtideError
    from lowtide.base.errors import RedisUnavailable as RedisUnavailable
    from lowtide.base.errors import UsageError as UsageError
    from lowtide.client import Client as Client
    from lowtide.handles import Batch as Batch
    from lowtide.handles import Job as Job
    from lowtide.jobs.in_job.current import Then as Then
    from lowtide.jobs.in_job.current import current_job as current_job
    from lowtide.jobs.in_job.permit import CapReached as CapReached
    from lowtide.jobs.in_job.reporting import BadCredentials as BadCredentials
    from lowtide.jobs.in_job.reporting import OutOfCredit as OutOfCredit
    from lowtide.jobs.in_job.reporting import RateLimited as RateLimited
    from lowtide.jobs.in_job.reporting import report as report
    from lowtide.jobs.in_job.typed import typed as typed
    from lowtide.rq_worker import SpawnWorker as SpawnWorker
    from lowtide.rq_worker import Worker as Worker
    from lowtide.service.tenants import NoSuchTenant as NoSuchTenant
    from lowtide.service.waits import JobFailed as JobFailed
else:  # A type checker that saw __getattr__ would accept any misspelt name.
    from importlib import import_module

    _NAMES_IN = {
        "lowtide.async_client": ["AsyncBatch", "AsyncClient", "AsyncJob"],
        "lowtide.base.errors": ["LowtideError", "RedisUnavailable", "UsageError"],
        "lowtide.client": ["Client"],
        "lowtide.handles": ["Batch", "Job"],
        "lowtide.jobs.in_job.current": ["Then", "current_job"],
        "lowtide.jobs.in_job.permit": ["CapReached"],
        "lowtide.jobs.in_job.reporting": ["BadCredentials", "OutOfCredit", "RateLimited", "report"],
        "lowtide.jobs.in_job.typed": ["typed"],
        "lowtide.rq_worker": ["SpawnWorker", "Worker"],
        "lowtide.service.tenants": ["NoSuchTenant"],
        "lowtide.service.waits": ["JobFailed"],
    }
    _MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names}
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)
