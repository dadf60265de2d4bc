"""New texts for the jobs of a batch's rows, from a mended template."""

from collections.abc import Collection, Iterator
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.base.names import column_name
from lowtide.files.job_maker import JobMaker
from lowtide.files.rows import Row
from lowtide.jobs.model import payload
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.model.title import title_of
from lowtide.jobs.query.batches import read_batch, read_results
from lowtide.store import RAW, Store


def reword_rows(
    store: Store, batch: str, template: str, job_ids: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """For each of the jobs that has a row: its id, and what the control script takes for it."""
    known = {column_name(heading) for heading in read_batch(store, batch).columns}
    maker = JobMaker(JobRequest(), template, known)
    for number, found in enumerate(read_results(store, batch), 1):
        if found.id not in job_ids:
            continue
        try:
            call = payload.read_call(store, found.id)
            if not call or call.function == payload.COMMAND or len(call.args) != 1:
                raise UsageError("its job was not made from a text, so retry it as it is.")
            args = maker.request(Row.of(number, found.row)).args
            data = payload.encode(call.function, args, call.kwargs)
        except UsageError as error:
            raise UsageError(f"Batch {batch}, row {number}: {error}") from None
        target = None if call.function == payload.HANDLER else call.function
        old, new = (title_of(JobRequest(target=target, args=it)) for it in (call.args, args))
        yield found.id, {RAW: [data], "title": new, "old_title": old}
