"""The one storage format that this version reads and writes. lowtide/migrate/ leads to it."""

from lowtide.base.errors import RedisUnavailable

FORMAT = 3  # as in lua/lib/base.lua


class StorageTooNew(RedisUnavailable):
    """Redis holds data in a format that a later version of lowtide wrote."""


class NeedsMigration(RedisUnavailable):
    """Redis holds an earlier format, or is on its way from one."""


def refusal(address: str, stored: int) -> RedisUnavailable:
    """With the present format, the cause is that a migration has not ended."""
    where = f"Redis at {address}"
    if stored > FORMAT:
        return StorageTooNew(
            f"{where} holds storage format {stored}, which is newer than this lowtide reads. "
            "Upgrade lowtide."
        )
    if stored == FORMAT:
        return NeedsMigration(
            f"{where} is being migrated. If that was cut off, run `lowtide migrate` again."
        )
    return NeedsMigration(
        f"{where} holds storage format {stored}, and this lowtide reads {FORMAT}. Stop every "
        "worker and dispatcher, then run `lowtide migrate`."
    )
