"""Erasing what the dispatcher keeps of deleted jobs' text. What stops a second run of one stays."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import cast

from lowtide.dispatcher.keys import destination_keys
from lowtide.dispatcher.receipts.delivery import ABOUT_JOB, withdraw
from lowtide.dispatcher.router.inbox import Inbox
from lowtide.dispatcher.router.message import JOB_PREFIX
from lowtide.dispatcher.todos.ledger import Ledger
from lowtide.jobs.control.erasing import pages
from lowtide.store import Store, decode_fields, keys


def erase_copies(store: Store, job_ids: Collection[str], event_ids: Collection[str]) -> None:
    with store.errors():
        destinations = cast(list[bytes], store.redis.zrange(keys.DESTINATIONS, 0, -1))
        sources = decode_fields(cast(dict[bytes, bytes], store.redis.hgetall(keys.SOURCES)))
    for destination in destinations:
        _erase_receipts(store, destination.decode(), job_ids, event_ids)
    for name, place in sources.items():
        for ids in pages(job_ids):
            _erase_errors(store, name, place, ids)
    for job_id in job_ids:
        if job_id.startswith(JOB_PREFIX):
            Inbox(store).erase_text(job_id.removeprefix(JOB_PREFIX))


def _erase_receipts(
    store: Store, destination: str, job_ids: Collection[str], event_ids: Collection[str]
) -> None:
    with store.errors():
        found = [
            event_id.decode()
            for event_id, body in store.redis.hscan_iter(destination_keys(destination)["messages"])
            if event_id.decode() in event_ids or json.loads(body).get(ABOUT_JOB) in job_ids
        ]
    for ids in pages(found):
        withdraw(store, destination, ids)


def _erase_errors(store: Store, source: str, place: str, job_ids: list[str]) -> None:
    while True:
        ledger = Ledger.read(store, source, place, job_ids)
        entries = [entry for entry in ledger.entries.values() if entry.error]
        for entry in entries:
            ledger.put(replace(entry, error=""))
        if not entries or ledger.save():
            return
