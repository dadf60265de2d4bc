"""The connection that a store keeps at hand is used again only when that is safe."""

import os

from lowtide.store import Store


def test_one_connection_serves_in_turn_but_never_two_at_once(store):
    pool = store.redis.connection_pool
    first = pool.get_connection()
    pool.release(first)
    pool.release(first)
    assert pool.get_connection() is first
    assert pool.get_connection() is not first


def test_one_that_redis_has_closed_is_opened_again(store, server):
    before = store.redis.client_id()
    other = Store.connect(server.url)
    other.redis.client_kill_filter(_id=before)
    other.close()
    assert store.redis.client_id() != before


def test_one_with_an_unread_reply_gives_that_to_nobody(store):
    connection = store.redis.connection_pool.get_connection()
    connection.send_command("ECHO", "stale")
    assert connection.can_read(5)
    store.redis.connection_pool.release(connection)
    assert store.redis.echo("fresh") == b"fresh"


def test_a_fork_does_not_use_its_parents(store, monkeypatch):
    parents, pid = store.redis.client_id(), os.getpid()
    monkeypatch.setattr(os, "getpid", lambda: pid + 1)
    assert store.redis.client_id() != parents
