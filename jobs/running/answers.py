"""What happened to a function that returned or raised, in a child process or in a thread."""

import json

from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED
from lowtide.base.text import one_line
from lowtide.jobs.in_job.call import RESULT_BYTES, Answer
from lowtide.jobs.model.outcome import EXCERPT_BYTES, Happened
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.query.log import Log

_ERROR_LENGTH = 500


def read_answer(answer: Answer, printed: str, log: Log, secrets: Secrets) -> Happened:
    if answer.result_json is not None:
        result_json = secrets.in_results.mask_json(answer.result_json)
        return Happened("succeeded", result_json, printed or _as_text(result_json))
    if unstored := secrets.in_results.mask(answer.unstored):
        log.note_returned(unstored)
    traceback = secrets.mask(answer.traceback).encode(errors="replace")
    log.write(traceback)
    was_called = answer.started and not answer.is_refused
    return Happened(
        "failed",
        # What the log cannot hold whole goes on to a file.
        json.dumps(unstored) if len(unstored.encode(errors="replace")) >= RESULT_BYTES else None,
        output=printed,
        error=one_line(secrets.mask(answer.error), _ERROR_LENGTH),
        traceback=traceback.decode(),
        usage=NOT_REPORTED if was_called else NOTHING_USED,
        needs_person=answer.returned or answer.is_refused,
        is_uncallable=not was_called,
    )


def _as_text(result_json: str) -> str:
    if result_json == "null":
        return ""
    text: str = json.loads(result_json) if result_json.startswith('"') else result_json
    return text[:EXCERPT_BYTES]
