"""What a job is called in lists and receipts."""

import shlex
from itertools import islice

from lowtide.base.errors import as_text
from lowtide.base.text import TITLE_LENGTH, one_line
from lowtide.jobs.model.request import JobRequest


def title_of(request: JobRequest) -> str:
    if given := request.options.get("title"):
        title = as_text(given, "title")
    elif request.argv is not None:
        title = shlex.join(request.argv)
    elif "." in (target := request.target or "") or len(request.args) != 1:
        shown = [f"{value!r:.60}" for value in request.args[:5]]
        for name, value in islice(request.kwargs.items(), 5):
            shown.append(f"{name}={value!r:.60}")
        title = f"{target}({', '.join(shown)})" if shown or "." in target else target
    else:
        title = str(request.args[0]).strip().partition("\n")[0] or target
    return one_line(title[: 20 * TITLE_LENGTH], TITLE_LENGTH)
