import asyncio
import sys

import work
from bullmq import Job, Queue, Worker


async def noop(job: Job, _token: str) -> int:
    return work.noop(job.data)


async def produce() -> None:
    queue = Queue("bench", {"connection": work.REDIS_URL})
    await queue.addBulk([{"name": "noop", "data": argument} for argument in work.arguments()])
    await queue.close()


async def serve(concurrency: int) -> None:
    options = {"connection": work.REDIS_URL, "concurrency": concurrency}
    if work.RATE:
        options["limiter"] = {"max": work.RATE, "duration": 1000}
        options["drainDelay"] = 0.01  # or a worker that meets the limit sleeps for seconds
    Worker("bench", noop, options)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[2])) if sys.argv[1] == "serve" else produce())
