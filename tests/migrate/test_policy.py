import json

from lowtide.jobs.model import payload
from lowtide.jobs.policy.applied import read_applied
from lowtide.migrate.policy import open_policy
from lowtide.store import keys
from tests.migrate.conftest import SNAPSHOTS


def change_document(store, table, name, **settings):
    document = json.loads(store.redis.hget(keys.POLICY, "document"))
    document[table][name] |= settings
    store.redis.hset(keys.POLICY, "document", json.dumps(document))


def test_a_policy_with_every_setting_of_the_last_release_opens_whole():
    stored = (SNAPSHOTS / "policy-2.json").read_text()
    opened = open_policy(stored)
    assert opened.notes == []
    assert opened.document["handlers"].keys() == json.loads(stored)["handlers"].keys()


def test_a_handler_that_is_refused_now_holds_back_only_its_own_jobs(load, migrate, fleet, store):
    load("full-2")
    change_document(store, "handlers", "other", retired=True)
    said = migrate()
    assert "The jobs of handler other wait for `lowtide apply`" in said
    assert "unknown setting 'retired'" in said
    assert "handler either wait" in said  # It is a pool of that one.
    assert fleet.claim(1, ["r"]) == []
    assert len(fleet.claim(1, ["todo"])) == 1


def test_a_limit_is_never_left_out(load, migrate, fleet, store):
    load("format-2")
    change_document(store, "providers", "p", retired_limit=1)
    assert "Nothing starts until `lowtide apply`" in migrate()
    assert read_applied(store).policy is None
    assert fleet.claim() == []
    fleet.apply('[providers.p]\n[handlers.echo]\nkind = "command"\nargv = ["cat"]\nprovider = "p"')
    assert "waiting" in [claim.job_id for claim in fleet.claim()]


def test_llm_score_has_its_replacement_named_and_its_questions_converted(load, migrate, store):
    load("full-1")
    question = payload.encode(payload.HANDLER, ["Help"], {"model": "m", "criteria": "It is {bad}."})
    store.redis.copy("rq:job:failed", "rq:job:score-1")
    store.redis.hset("rq:job:score-1", "data", question)
    for said in (migrate(dry_run=True), migrate()):
        assert "Handler scorer calls lowtide.llm_score" in said
        assert 'kind = "llm"' in said
    asked = payload.read_call(store, "score-1")
    assert (asked.args, list(asked.kwargs)) == (["Help"], ["system"])
    assert "It is {bad}." in asked.kwargs["system"]
