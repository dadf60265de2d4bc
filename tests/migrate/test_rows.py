from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.batches import read_results
from lowtide.jobs.submit.enqueue import Enqueuer, NewBatch


def test_a_batch_of_the_last_release_knows_its_rows_again(load, migrate, store):
    load("full-2")
    migrate()
    had = [row.id for row in read_results(store, "nightly")]
    rows = [
        JobRequest(target="echo", args=["x"], row={"sku": n}, batch="nightly") for n in range(5)
    ]
    jobs = Enqueuer(store).enqueue(rows, batch=NewBatch(skips_known_rows=True))
    assert [job.id for job in jobs if job.duplicate] == had and not jobs[-1].duplicate
