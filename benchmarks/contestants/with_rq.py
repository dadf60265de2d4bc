import work
from redis import Redis
from rq import Queue

if __name__ == "__main__":
    jobs = [Queue.prepare_data(work.noop, [argument]) for argument in work.arguments()]
    Queue(connection=Redis.from_url(work.REDIS_URL)).enqueue_many(jobs)
