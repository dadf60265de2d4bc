import pytest
import redis

from lowtide.store import Script
from lowtide.store.failures import explain


@pytest.mark.parametrize("named", ["script: 6b1bf486c8, on", "script: on"], ids=["Redis", "Valkey"])
def test_a_scripts_error_keeps_only_its_cause(named):
    error = redis.ResponseError(f"WRONGTYPE Wrong kind of value {named} @user_script:1.")
    message = str(explain(error, "here", Script("jobs/unswept")))
    assert "unswept.lua:1: WRONGTYPE Wrong kind of value. Either" in message
