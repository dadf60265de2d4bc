"""The manual's Python, run as it is printed. Only what it leaves to the reader is made up here."""

import re
import subprocess
import sys
from decimal import Decimal
from importlib import import_module
from types import SimpleNamespace

from fastapi.testclient import TestClient

from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.store import Store
from tests.dispatcher.receipts.test_webhook import SECRET, Receiver
from tests.support import ROOT
from tests.support.billing_provider import BillingProvider

OCR = "def ocr(url):\n    return f'text of {url}'\n"


def example(page, words, language="python"):
    """The one block of the page that has these words."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    (block,) = (block for block in blocks if words in block)
    return block


def run(source, **names):
    exec(source, names)
    return SimpleNamespace(**names)


def test_the_readme(start, capsys):
    with start("[providers.deepseek]", myapp=OCR).working():
        run(example("README.md", "Client()"), url="a")
    assert capsys.readouterr().out == "text of a\n"


def test_submitting_from_python(start):
    fleet = start("[providers.gitee]", myapp=OCR)
    with fleet.working():
        ran = run(example("docs/python.md", "tide.pause("), url="a", urls=["b", "c"])
    fleet.advance("10m")
    fleet.run()
    assert [ran.text, *(job.wait(0) for job in ran.jobs)] == [f"text of {url}" for url in "abc"]


def test_metadata(start):
    fleet = start(myapp=OCR)
    with fleet.working():
        run(example("docs/python.md", "metadata="), tide=fleet.client, url="a")


def test_a_function_that_reports_and_is_turned_away(start):
    fleet = start(myapp=example("docs/handlers.md", "RateLimited"))
    paid = SimpleNamespace(status_code=200, json=lambda: {"tokens": 9, "summary": "short"})
    replies = [SimpleNamespace(status_code=429, headers={"Retry-After": "30"}), paid]
    import_module("myapp").client = SimpleNamespace(post=lambda *_, **__: replies.pop(0))
    job = fleet.client.submit("myapp.summarize", "long")
    assert fleet.run() == []
    fleet.advance("1m")
    (receipt,) = fleet.run()
    assert (job.wait(0), receipt.cost, receipt.tokens) == ("short", Decimal("0.02"), 9)


def test_after_other_jobs(start):
    submitting, merge = example("docs/chains.md", "after=pages").split("\n\n\n")
    settings = '[handlers.ocr]\nkind = "function"\nfunction = "myapp.ocr"'
    fleet = start(settings, myapp=f"from lowtide import current_job\n{OCR}{merge}")
    run(submitting, tide=fleet.client, urls="ab")
    last = fleet.run()[-1]
    assert fleet.client.job(last.job_id).wait(0) == "text of a\ntext of b"


def test_children(start):
    made_up = "pages_of = str.split\nread_page = str.upper\n"
    myapp = made_up + example("docs/chains.md", "job.spawn(")
    fleet = start(example("docs/chains.md", "spawns", "toml"), myapp=myapp)
    job = fleet.client.submit("document", "one two")
    fleet.run()
    assert job.wait(0) == "ONE\nTWO"
    assert [job.target for job in fleet.submitted] == ["document", "page", "page"]


def test_permits(start):
    source = example("docs/meter.md", "tide.permit(")
    made_up = """
class read_page:
    cost = 0.004
    def __init__(self, url=None): pass
    def __await__(self):
        return self
        yield
"""
    fleet = start("[providers.ocr]", myapp=made_up + source)
    import_module("myapp")
    fleet.client.submit("myapp.read_pages", args=[["a", "b"]], provider="ocr")
    (receipt,) = fleet.run()
    assert (receipt.state, receipt.calls, receipt.cost) == ("succeeded", 2, Decimal("0.008"))
    spent = {row["tenant"]: row["cost"] for row in fleet.client.spend(by="tenant")}
    assert spent == {"acme": Decimal("0.004"), "default": Decimal("0.008")}


def test_a_metered_function_against_a_mock(start, monkeypatch):
    monkeypatch.setattr("tests.support.billing_provider.KEY", "")  # It asks for none.
    settings = example("docs/meter.md", "[handlers.summarize]", "toml")
    fleet = start(settings, myapp=example("docs/meter.md", "client = OpenAI()"))
    with BillingProvider() as provider:
        run(example("docs/python.md", "mock_url"), fleet=fleet, mock_url=f"{provider.url}/v1")
        fleet.client.submit("summarize", "a long text")
        (receipt,) = fleet.run()
    assert (receipt.state, receipt.cost_basis, receipt.calls) == ("succeeded", "metered", 1)
    assert provider.seen[0].body["messages"][0]["content"] == "Summarise: a long text"


def test_a_remote_handler(start):
    settings = example("docs/remote.md", "[handlers.ocr]", "toml").partition("env =")[0]
    fleet = start(settings, ocr=example("docs/remote.md", "class Ocr"))
    task = SimpleNamespace(is_done=False, text="read")
    import_module("ocr").api = SimpleNamespace(create=lambda url, **_: "t1", get={"t1": task}.get)
    job = fleet.client.submit("ocr", "a")
    for state in ("tracking", "tracking", "succeeded"):
        task.is_done = state == "succeeded"
        fleet.run()
        assert job.state == state
        fleet.advance("10s")
    assert job.wait(0) == "read"


def test_receiving_a_webhook(start, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    fleet, saved = start(myapp=OCR), {}
    app = run(example("docs/receipts.md", "webhook.verify"), save=saved.__setitem__).app
    fleet.client.submit("myapp.ocr", "a", metadata={"order": 17})
    fleet.run()
    with Receiver() as receiver:
        receipts = {"webhook": {"url": receiver.url, "secret_env": "HOOK_SECRET"}}
        Dispatcher(Store.connect(fleet.url), DispatcherSettings(receipts=receipts)).deliver_once()
    ((_, headers, body),) = receiver.tries
    for content, status in [(body.replace(b"17", b"18"), 401), (body, 200)]:
        reply = TestClient(app).post("/hooks/lowtide", content=content, headers=headers)
        assert reply.status_code == status
    assert saved == {17: "text of a"}


def test_one_line_gives_pytest_a_fleet(tmp_path, server, monkeypatch):
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    files = {
        "pyproject.toml": example("docs/python.md", "addopts", "toml"),
        "myapp.py": example("docs/python.md", "# myapp.py") + "post_reminder = None\n",
        "test_myapp.py": example("docs/python.md", "# test_myapp.py"),
        "conftest.py": "import myapp",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
    assert server.client.keys() == []
