"""A producer that runs the release. It reads a list of jobs a line, and answers with their ids."""

import json
import sys

import lowtide

with lowtide.Client() as client:
    for line in sys.stdin:
        jobs = json.loads(line)
        if "batch" in jobs[0]:
            added = client.submit_many(jobs)
        else:
            added = [client.submit(job.pop("target"), **job) for job in jobs]
        print(json.dumps([job.id for job in added]), flush=True)
