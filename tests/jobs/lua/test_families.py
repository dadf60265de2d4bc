"""Families on real workers."""

import sys

import pytest

from lowtide import Client
from tests.support import wait_until

APP = """
import time
from lowtide import Then, current_job

def read_document(pages):
    job = current_job()
    job.board["language"] = "de"
    for page in range(pages):
        job.spawn("page", args=[page])
    return Then(merge, args=["+"])

def read_page(number):
    return f"{current_job().board['language']}{number}"

def merge(joint):
    return joint.join(current_job().inputs)

def until_canceled():
    job = current_job()
    job.progress(3, 10, "reading")
    while not job.is_canceled:
        time.sleep(0.01)
"""
SCRIPT = f"""
lowtide() {{ "{sys.executable}" -m lowtide "$@"; }}
if [ "$(cat)" = merge ]; then lowtide job inputs; exit; fi
lowtide job board language '"fr"' && lowtide job spawn page 7 && lowtide job then merge
"""
SETTINGS = """
[providers.p]
concurrency = 1
[handlers.document]
kind = "function"
function = "app.read_document"
provider = "p"
spawns = ["page"]
[handlers.page]
kind = "function"
function = "app.read_page"
provider = "p"
[handlers.script]
kind = "command"
argv = ["sh", "SCRIPT"]
spawns = ["page"]
"""


@pytest.fixture
def tide(project, server):
    project.write("app.py", APP)
    project.apply(SETTINGS.replace("SCRIPT", str(project.write("script.sh", SCRIPT))))
    with Client(server.url) as client:
        yield client


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_document_its_fifty_pages_and_a_merge_run_on_one_slot(project, tide, isolation):
    project.start_workers(1, "--slots", 1, "--isolation", isolation)
    document = tide.submit("document", args=[50])
    chained = tide.submit("app.merge", args=[""], after=[document])
    assert chained.wait(60) == document.wait() == "+".join(f"de{page}" for page in range(50))
    assert document.receipt.attempts == 1
    shown = project.run("show", document.id).stdout
    assert ("(succeeded): 49" in shown, 'language = "de"' in shown) == (True, True)


def test_a_command_spawns_and_goes_on(project, tide):
    project.start_workers()
    assert tide.submit("script", "start").wait(60).strip() == '["fr7"]'


def test_a_job_in_a_thread_shows_progress_and_sees_its_cancel(project, tide):
    project.start_workers(1, "--isolation", "thread")
    job = tide.submit("app.until_canceled")
    shown = wait_until(lambda: project.json("show", job.id)["progress"])
    assert shown == {"done": 3, "total": 10, "note": "reading"}
    job.cancel()
    wait_until(lambda: job.receipt)
