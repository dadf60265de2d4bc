"""The releases did not note which ended jobs are still needed, and by whom."""

from collections.abc import Iterator

from lowtide.migrate.fenced import FencedStore, pages
from lowtide.store import Script, keys
from lowtide.store.transport import RQ_PREFIX

_NOTE_NEEDS = Script("migrate/note_needs")
_JOB = f"{RQ_PREFIX}:job:"
_JOBS_AT_ONCE = 20  # Their records are read whole.


def note_needs(store: FencedStore) -> Iterator[int]:
    for names in pages(store.names(_JOB + "*"), _JOBS_AT_ONCE):
        store.run(_NOTE_NEEDS, {"ids": [name.removeprefix(_JOB) for name in names]})
        yield len(names)
    for key in store.names(keys.BORROWED + "*"):
        borrowed = (field.split()[0] for field, _ in store.fields(key))
        for ids in pages(borrowed, _JOBS_AT_ONCE):
            store.run(_NOTE_NEEDS, {"ids": ids, "batch": key.removeprefix(keys.BORROWED)})
            yield len(ids)
