import pytest

from lowtide.jobs.meter.script_load import MOST_BYTES, MOST_CALLS, first_load


@pytest.mark.parametrize(
    ("sizes", "taken"),
    [([], 0), ([1] * 100, MOST_CALLS), ([MOST_BYTES // 2] * 3, 2), ([MOST_BYTES + 1, 1], 1)],
)
def test_a_load_is_bounded_in_count_and_size_yet_always_gets_on(sizes, taken):
    assert first_load(sizes, int) == sizes[:taken]
