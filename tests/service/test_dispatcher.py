"""The operations on sources, receipts and verdicts. Their commands are tested in dispatcher/."""

import pytest

from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service import Service
from lowtide.service.caller import Caller, Forbidden
from lowtide.service.receipts import Receipts
from lowtide.service.sources import Sources
from lowtide.service.triage import Verdicts


@pytest.mark.parametrize("operations", [Sources, Receipts, Verdicts])
def test_a_tenant_gets_none_of_them(store, operations):
    with pytest.raises(Forbidden):
        operations(Service(store, FleetPolicy(), Caller("token", tenant="acme")))
