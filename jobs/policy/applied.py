"""The policy that is in Redis.

Its models take longer to load than most commands take to run, so they are loaded only when
the policy is read.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from lowtide.base.units import from_ms
from lowtide.store import Script, Store

if TYPE_CHECKING:
    from lowtide.jobs.policy.fleet import FleetPolicy
    from lowtide.jobs.policy.handlers import Handler

_READ_POLICY = Script("admission/read_policy")


@dataclass(frozen=True)
class Applied:
    """Without a policy, `problem` is a key of reasons.POLICY_PROBLEMS."""

    policy: "FleetPolicy | None"
    revision: str | None
    problem: str | None
    now: datetime

    @property
    def handlers(self) -> "dict[str, Handler]":
        return self.policy.handlers if self.policy else {}

    @property
    def policy_or_blank(self) -> "FleetPolicy":
        from lowtide.jobs.policy.fleet import FleetPolicy

        return self.policy or FleetPolicy()


def read_applied(store: Store) -> Applied:
    from lowtide.jobs.policy.fleet import parse_document

    reply = store.run(_READ_POLICY)
    policy = parse_document(reply["document"]) if "document" in reply else None
    problem = None if policy else reply.get("problem", "unreadable")
    return Applied(policy, reply.get("revision"), problem, from_ms(reply["now_ms"]))
