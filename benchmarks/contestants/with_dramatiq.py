import dramatiq
import work
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

broker = RedisBroker(url=work.REDIS_URL)
broker.add_middleware(
    Results(backend=RedisBackend(url=work.REDIS_URL, use_namespace_prefix_keys=True))
)
dramatiq.set_broker(broker)
noop = dramatiq.actor(work.noop, store_results=True)

if __name__ == "__main__":
    for argument in work.arguments():
        noop.send(argument)
