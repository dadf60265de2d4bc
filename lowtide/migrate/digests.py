"""The releases queued a digest's text, not its times. So one that waits goes out as a receipt."""

from collections.abc import Iterator

from lowtide.dispatcher.keys import destination_keys
from lowtide.migrate.fenced import FencedStore
from lowtide.store import keys


def hand_over(store: FencedStore) -> Iterator[int]:
    for key in store.names(destination_keys("digest:*")["messages"]):
        name = key.removeprefix(keys.DESTINATION).removesuffix(":messages")
        old, new = destination_keys(name), destination_keys(name.replace("digest:", "notify:", 1))
        for id_, body in list(store.fields(key)):
            due_ms = id_.partition("-")[0]
            store.write(
                [
                    ("HSET", new["messages"], id_, body),
                    *(("ZADD", new[part], due_ms, id_) for part in ("due", "born")),
                    *(("ZREM", old[part], id_) for part in ("due", "born")),
                    *(("HDEL", old[part], id_) for part in ("tries", "messages")),
                ]
            )
            yield 1
