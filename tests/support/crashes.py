"""A producer that loses Redis just as it adds jobs."""

from contextlib import contextmanager

import pytest

from lowtide.base.errors import RedisUnavailable
from lowtide.jobs.submit.enqueue import Enqueuer


@contextmanager
def crashing_at_enqueue(*, is_stored):
    """The block must end in that crash, which comes before or after the jobs are stored."""
    whole = Enqueuer.enqueue

    def crash(*arguments):
        if is_stored:
            whole(*arguments)
        raise RedisUnavailable("gone")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RedisUnavailable):
        patch.setattr(Enqueuer, "enqueue", crash)
        yield
