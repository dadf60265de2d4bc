import work
from celery import Celery

app = Celery(broker=work.REDIS_URL, backend=work.REDIS_URL)
if not work.RATE:  # or a worker whose prefetch is full sleeps for up to a second
    app.conf.worker_prefetch_multiplier = 0
noop = app.task(work.noop, name="noop", rate_limit=work.RATE or None)

if __name__ == "__main__":
    for argument in work.arguments():
        noop.delay(argument).forget()  # or the producer would stay subscribed to the result
