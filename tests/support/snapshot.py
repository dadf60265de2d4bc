"""Taking Redis back in time, as a restart from a snapshot does."""


def take_snapshot(store):
    """Returns the function that goes back to it."""
    dumps = {key: store.redis.dump(key) for key in store.redis.scan_iter()}

    def go_back():
        store.redis.flushall()
        for key, dump in dumps.items():
            store.redis.restore(key, 0, dump)

    return go_back
