"""`lowtide add --wait`"""

import re
from contextlib import closing
from pathlib import Path

from lowtide.jobs.worker.settlement import settle_call
from lowtide.store import Store
from tests.support.executions import Bench
from tests.support.fleet import Fleet


def test_a_result_in_a_file_is_named_and_is_no_empty_success(
    server, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    (fleet := Fleet(Store.connect(server.url), None)).apply()
    arguments = "--key", "k", "--", "head", "-c", "2000000", "/dev/zero"
    command("add", *arguments)
    with closing(Bench(fleet.store, tmp_path / "home")) as bench:
        assert fleet.store.run(*settle_call([bench.perform(*fleet.claim())])) == ["succeeded"]

    said = command("add", "--wait", *arguments, status=1)
    (file,) = re.findall(r"kept whole in (\S+)", said)
    assert Path(file).read_bytes() == bytes(2_000_000)
