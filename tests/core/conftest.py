import pytest

from tests.core.fleet import Fleet


@pytest.fixture
def fleet(store, clock):
    return Fleet(store, clock)
