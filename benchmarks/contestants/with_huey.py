import work
from huey import RedisHuey

huey = RedisHuey("bench", url=work.REDIS_URL)
noop = huey.task()(work.noop)

if __name__ == "__main__":
    for argument in work.arguments():
        noop(argument)
