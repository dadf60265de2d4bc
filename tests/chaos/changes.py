"""Changes of the policy, to be made under waiting and tracked jobs."""

from collections.abc import Callable
from typing import Any

from lowtide.jobs.policy.fleet import FleetPolicy

# The handlers that change, each with its doubles in the east and in the west.
MOVING = {"moving": ("east", "west"), "moving_remote": ("east_remote", "west_remote")}

Handlers = dict[str, Any]


def move(handlers: Handlers) -> Handlers:
    return handlers | {name: handlers[west] for name, (_, west) in MOVING.items()}


def rename(handlers: Handlers) -> Handlers:
    return {f"{name}_2" if name in MOVING else name: h for name, h in handlers.items()}


def make_pool(handlers: Handlers) -> Handlers:
    return handlers | {name: {"kind": "pool", "members": pair} for name, pair in MOVING.items()}


def changed(policy: FleetPolicy, change: Callable[[Handlers], Handlers]) -> FleetPolicy:
    return FleetPolicy.model_validate(dict(policy) | {"handlers": change(policy.handlers)})
