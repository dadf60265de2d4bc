import subprocess
import sys

# Only a function with annotations of pydantic's kind leads to `signature`.
IMPORT_ALL = """
import importlib, pkgutil, sys
from lowtide.jobs import in_job
for found in pkgutil.iter_modules(in_job.__path__):
    if found.name != "signature":
        importlib.import_module(f"{in_job.__name__}.{found.name}")
print(*sys.modules)
"""


def test_what_runs_inside_a_job_loads_neither_redis_nor_pydantic():
    loaded = set(subprocess.check_output([sys.executable, "-c", IMPORT_ALL], text=True).split())
    assert "lowtide.jobs.in_job.child" in loaded
    assert not loaded & {"redis", "pydantic"}
