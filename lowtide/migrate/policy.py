"""The stored policy, which has to open even where settings have gone or become stricter."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import FleetPolicy, extend
from lowtide.jobs.policy.handler_changes import note_places
from lowtide.migrate.fenced import FencedStore
from lowtide.store import keys

_HANDLER = re.compile(r"\bhandlers\.([\w-]+)")


@dataclass
class Opened:
    document: dict[str, Any] | None = None  # None if there is none, or it cannot be opened
    notes: list[str] = field(default_factory=list)  # what a person has to do about it


def open_policy(stored: str) -> Opened:
    """A handler that is no longer valid is left out, and its jobs wait. A limit never is.

    So a limit that goes or changes has to be rewritten here. A test opens a policy that has every
    setting of format 2, and fails until it is.
    """
    try:
        document = json.loads(stored)
        handlers = dict(document.get("handlers", {}))
    except (ValueError, TypeError, AttributeError):
        return Opened()  # `status` says so, as it did before.
    notes = []
    while True:
        try:
            policy = FleetPolicy.model_validate(document | {"handlers": handlers})
            break
        except ValidationError as error:
            first = error.errors()[0]
            problem = ".".join(map(str, first["loc"])) + " " + first["msg"]
            problem = problem.replace("Value error, ", "").strip()
            found = _HANDLER.match(problem)
            if not found or handlers.pop(found[1], None) is None:
                return Opened(None, [f"Nothing starts until `lowtide apply`: {problem}"])
            notes.append(f"The jobs of handler {found[1]} wait for `lowtide apply`: {problem}")
    notes += [
        f"Handler {name} calls lowtide.llm_score, which this version does not have. Give it "
        'kind = "llm", a `model` and a provider with an `api`, remove `model` from [triage.llm], '
        "and run `lowtide apply`."
        for name in policy.handlers
        if handlers[name].get("function") == "lowtide.llm_score"
    ]
    return Opened(document | {"handlers": handlers}, notes)


def compile_anew(store: FencedStore) -> Iterator[int]:
    """The scripts read entries that are compiled from the document, and those have changed."""
    if document := open_policy(store.text(keys.POLICY, "document")).document:
        store.write([("HSET", keys.POLICY, "document", json.dumps(document))])
        extend(store)
        note_places(store, read_applied(store).handlers)  # Format 1 noted none.
    yield 1
