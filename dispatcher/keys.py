"""The keys of one source or destination. Scripts are handed them in their requests."""

from lowtide.store import keys


def source_keys(name: str) -> dict[str, str]:
    base = keys.SOURCE + name
    return {
        "health": f"{base}:health",  # hash: the last poll and how it went
        "ledger": f"{base}:ledger",  # hash: job id -> entry
        "version": f"{base}:version",  # string: changes with the ledger
        "unmigrated": f"{base}:unmigrated",  # string: the list waits for `lowtide migrate`
        "snapshot": f"{base}:snapshot",  # string: what the last good poll saw, as JSON
    }


def destination_keys(name: str) -> dict[str, str]:
    base = keys.DESTINATION + name
    return {
        "state": f"{base}:state",  # hash: the last event collected, the last error
        "messages": f"{base}:messages",  # hash: event id -> what to send
        "tries": f"{base}:tries",  # hash: event id -> failures so far
        "due": f"{base}:due",  # sorted set: event id, by the time of its next try
        "born": f"{base}:born",  # sorted set: event id, by the time of the event
    }
