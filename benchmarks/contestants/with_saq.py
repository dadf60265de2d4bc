import asyncio
import sys

import work
from saq import Queue, Worker

queue = Queue.from_url(work.REDIS_URL)


async def noop(_context: object, *, marks_path: str) -> int:
    return work.noop(marks_path)


async def produce() -> None:
    for argument in work.arguments():
        await queue.enqueue("noop", marks_path=argument)
    await queue.disconnect()


async def serve(concurrency: int) -> None:
    await Worker(queue, functions=[noop], concurrency=concurrency).start()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[2])) if sys.argv[1] == "serve" else produce())
