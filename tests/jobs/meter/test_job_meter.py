import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.meter import Meter
from tests.jobs.meter.conftest import held, spent
from tests.support import wait_until
from tests.support.billing_provider import PRICE
from tests.support.executions import running

REQUEST = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}


def test_a_bill_has_a_payer_for_each_of_its_providers_and_no_other(fleet, store, provider):
    limits = f"api = {provider.api}\nprice = {PRICE}\n"
    fleet.apply("".join(f"[providers.{name}]\n{limits}" for name in "pqr"))
    fleet.add()
    (claim,) = fleet.claim()
    payers = [Payer(name, job=claim.job_id, execution=claim.execution_id) for name in "pq"]
    with closing(Meter(store)) as meter:
        own = meter.open(
            running(claim), payers, claim.policy, in_peak=False, allowance=None, cap=""
        )

        def status_at(name):
            with closing(HTTPConnection(urlsplit(own.addresses["openai"]).netloc)) as connection:
                path, key = f"/{name}/openai/chat/completions", {"x-api-key": own.token}
                connection.request("POST", path, json.dumps(REQUEST), key)
                return connection.getresponse().status

        assert own.addresses["openai"].endswith("/p/openai")
        assert [status_at(name) for name in "pqr"] == [200, 200, 401]
        wait_until(lambda: spent(store, "provider:q") and not held(store), "the charges")
        assert own.close().paid.calls == 2
    assert spent(store, "provider:p") == spent(store, "provider:q") == provider.bill / 2
