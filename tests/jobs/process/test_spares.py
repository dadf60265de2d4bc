"""A folder that a function left empty serves again, but only its own tenant."""

from contextlib import closing

from tests.support.executions import Bench

MODULE = """
import os

held = []  # While a folder is open, no other gets its number.

def folder():
    held.append(os.open(".", os.O_RDONLY))
    return os.fstat(held[-1]).st_ino
"""


def test_a_tenant_never_gets_a_folder_that_anothers_child_may_hold(fleet, tmp_path, monkeypatch):
    def folder_of(tenant):
        fleet.add(target="h", tenant=tenant)
        return int(bench.perform(*fleet.claim())["summary"])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "holding.py").write_text(MODULE)
    fleet.apply('[providers.p]\n[handlers.h]\nkind = "function"\nfunction = "holding.folder"')
    with closing(Bench(fleet.store, tmp_path / "home")) as bench:
        a, b, a_again, b_again = map(folder_of, "abab")
    assert a == a_again != b == b_again
