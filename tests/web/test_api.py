import json

import pytest

from lowtide.web import schemas
from lowtide.web.guard import MOST_BODY_BYTES
from tests.support.scenes import TOKENS, lose_job

JOBS = "/api/v1/jobs"


@pytest.fixture
def ana(client_of):
    return client_of("ana")


@pytest.fixture
def acme(client_of):
    return client_of("acme")


def read(reply, schema, status=200):
    """The body, which must be just what OpenAPI says."""
    assert reply.status_code == status, reply.text
    schema.model_validate_json(reply.text)
    return reply.json()


def submit(client, **fields):
    reply = client.post(JOBS, json={"handler": "echo", **fields})
    return read(reply, schemas.Submitted, 201)["id"]


def refusal(reply, status):
    return read(reply, schemas.Error, status)["error"]


def operations(client):
    paths = client.get("/openapi.json").json()["paths"]
    return [(method, path, about) for path in paths for method, about in paths[path].items()]


def test_a_job_is_submitted_explained_and_read(acme, fleet):
    job = submit(acme, text="héllo\nworld")
    why = read(acme.get(f"{JOBS}/{job}/why"), schemas.Why)
    assert [reason["code"] for reason in why["reasons"]] == ["no_worker"]

    (claim,) = fleet.claim()
    fleet.settle(claim, result_json='{"n": 1}', output="done", details={"workspace": "/srv/w"})
    fleet.store.redis.set(f"lowtide:log:{job}", b"a line \xff")
    found = read(acme.get(f"{JOBS}/{job}"), schemas.JobWithResult)
    assert (found["state"], found["title"], found["tenant"]) == ("succeeded", "héllo", "acme")
    assert (found["result"], found["worker"], found["details"]) == ({"n": 1}, None, {})
    assert acme.get(f"{JOBS}/{job}/log").text == "a line \ufffd"


def test_a_key_makes_one_job_for_each_tenant(acme, client_of):
    job = submit(acme, text="a", key="k")
    again = acme.post(JOBS, json={"handler": "echo", "text": "a", "key": "k"})
    assert read(again, schemas.Submitted) == {"id": job, "state": "waiting", "duplicate": True}
    assert submit(client_of("globex"), text="b", key="k") != job


def test_all_but_health_and_metrics_needs_a_token(ana, client_of):
    nobody = client_of()
    asked = [(method, path) for method, path, _ in operations(ana)]
    asked += [("get", path) for path in ("/", "/jobs/x", "/openapi.json", "/nowhere")]
    assert len(asked) == 40
    for method, path in asked:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKENS["ana"]}):
            assert nobody.request(method, path, headers=headers).status_code == 401, path
    assert nobody.get("/healthz").json() == {"redis": "up"}
    assert "lowtide_redis_up 1.0" in nobody.get("/metrics").text
    # A token in a URL ends up in logs, so only the link to the page may have one.
    assert nobody.get("/api/v1/status", params={"token": TOKENS["ana"]}).status_code == 401


def test_a_tenant_is_refused_whatever_is_for_operators(ana, acme, fleet):
    job = submit(acme)
    reserved = [o for o in operations(ana) if o[2].get("description", "").startswith("For oper")]
    assert len(reserved) == 27
    for method, path, _ in reserved:
        body = {"state": "failed"} if path.endswith("resolve") else {}
        body |= {"where": {"state": "failed"}} if path.count("/") == 4 and "jobs" in path else {}
        body |= {"budget": 1} if path.endswith("budget") else {}
        body = {"ids": [job]} if path == f"{JOBS}/keep" else body
        reply = acme.request(method, path.format(job_id=job, name="b", token_id="b.1"), json=body)
        assert "operator" in refusal(reply, 403)
    assert [acme.get(path).status_code for path in ("/", f"/jobs/{job}")] == [403, 403]
    assert len(fleet.claim()) == 1


def test_a_tenant_cannot_better_its_own_terms(ana, acme):
    terms = {"priority": 5, "cost": 0, "account": "main", "allow_peak": True, "by": "23:00"}
    terms |= {"tokens": 0, "provider": "default", "timeout": "9h", "retries": 9, "backoff": 1}
    terms |= {"idempotent": True, "tenant": "globex"}
    for name, value in terms.items():
        assert name in refusal(acme.post(JOBS, json={"handler": "echo", name: value}), 403)
    assert "may not submit" in refusal(acme.post(JOBS, json={"handler": "private"}), 403)
    assert ana.get(JOBS).json()["jobs"] == []

    job = ana.get(f"{JOBS}/{submit(ana, **terms)}").json()
    assert (job["priority"], job["account"], job["tenant"]) == (5, "main", "globex")


def test_a_tenant_sees_only_its_own_jobs(ana, acme, client_of):
    own, other = submit(acme), submit(client_of("globex"))
    for method, tail in [("get", ""), ("get", "/why"), ("get", "/log"), ("post", "/cancel")]:
        hidden, absent = (acme.request(method, f"{JOBS}/{id}{tail}") for id in (other, "none"))
        assert refusal(hidden, 404).replace(other, "none") == refusal(absent, 404)
    listed = read(acme.get(JOBS), schemas.Jobs)
    assert ([job["id"] for job in listed["jobs"]], listed["is_complete"]) == ([own], True)
    assert [job["state"] for job in ana.get(JOBS).json()["jobs"]] == ["waiting"] * 2
    assert ana.get(JOBS, params={"limit": 1}).json()["is_complete"] is False

    assert "tenant acme" in refusal(acme.get(JOBS, params={"tenant": "globex"}), 403)
    assert [job["id"] for job in ana.get(f"{JOBS}?tenant=globex").json()["jobs"]] == [other]
    assert "'tenant'?" in refusal(ana.get(f"{JOBS}?tennant=globex"), 400)
    assert "twice" in refusal(ana.get(f"{JOBS}?tenant=globex&tenant=acme"), 400)
    assert read(acme.post(f"{JOBS}/{own}/cancel"), schemas.Job)["state"] == "canceled"


def test_a_tenant_learns_that_it_is_paused_but_not_the_note(ana, acme):
    job = submit(acme)
    ana.post("/api/v1/pause", json={"reason": "globex leaked a key"})
    assert "globex leaked" in ana.get(f"{JOBS}/{job}/why").text
    reply = acme.get(f"{JOBS}/{job}/why")
    assert reply.json()["reasons"][0]["code"] == "paused"
    assert "globex" not in reply.text


def test_an_operator_pauses_and_resumes_under_their_name(ana, fleet):
    submit(ana)
    asked = {"provider": "p", "reason": "outage", "duration": "1h"}
    paused = read(ana.post("/api/v1/pause", json=asked), schemas.Paused)
    assert (paused["scope"], bool(paused["until"])) == ("provider:p", True)
    assert fleet.claim() == []
    assert ana.get("/api/v1/status").json()["pauses"][0]["reason"] == "outage"

    resumed = read(ana.post("/api/v1/resume", json={"provider": "p"}), schemas.Resumed)
    assert (resumed["released"], resumed["unlimited"]) == ({"p": 1}, ["p"])
    assert len(fleet.claim()) == 1
    entries = [schemas.AuditEntry(**entry) for entry in ana.get("/api/v1/audit?limit=2").json()]
    assert [(e.action, e.by) for e in entries] == [("pause", "ana (web)"), ("resume", "ana (web)")]


def test_an_operator_retries_and_resolves(ana, fleet):
    first, second = lose_job(fleet), lose_job(fleet)
    assert len(ana.get(JOBS, params={"state": "needs_person"}).json()["jobs"]) == 2
    assert read(ana.post(f"{JOBS}/{first}/retry"), schemas.Job)["state"] == "waiting"
    resolved = ana.post(f"{JOBS}/{second}/resolve", json={"state": "succeeded"})
    assert read(resolved, schemas.Job)["summary"] == "resolved as succeeded by ana (web)"
    assert "succeeded" in refusal(ana.post(f"{JOBS}/{second}/retry"), 409)


def test_bad_requests_say_what_is_wrong_and_change_nothing(ana, store):
    before = set(store.redis.keys())
    for path, body, words in [
        ("jobs", '{"handler": "os.getpid"}', "no valid name"),
        ("jobs", '{"handler": "echo", "argv": ["id"]}', "No field 'argv'"),
        ("jobs", '{"handler": "ecko"}', "Did you mean 'echo'?"),
        ("jobs", '{"handler": "echo", "priority": true}', "priority:"),
        ("jobs", '{"handler": "echo", "delay": "soon"}', "not a duration"),
        ("jobs", '{"handler": "echo", "args": [NaN]}', "JSON"),
        ("jobs", '{"handler": "echo", "text": "a", "args": [1]}', "one text"),
        ("jobs", json.dumps({"handler": "echo", "text": "x" * 2**21}), "MiB"),
        ("jobs", '{"handler": ', "not JSON"),
        ("jobs", "[]", "JSON object"),
        ("jobs", "", "JSON object"),
        ("jobs", "[" * 100_000, "body"),
        ("pause", '{"provder": "p"}', "Did you mean 'provider'?"),
        ("pause", '{"provider": "q"}', "no provider 'q'"),
        ("pause", '{"provider": ""}', "no valid provider"),
        ("pause?provider=p", "", "JSON body"),
    ]:
        assert words in refusal(ana.post(f"/api/v1/{path}", content=body), 400), body[:80]
    assert set(store.redis.keys()) == before


def test_json_is_read_however_it_is_labelled(ana):
    body = '\ufeff{"handler": "echo", "text": "你好"}'.encode()
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    job = read(ana.post(JOBS, content=body, headers=form), schemas.Submitted, 201)
    assert ana.get(f"{JOBS}/{job['id']}").json()["title"] == "你好"


def test_a_large_body_is_refused_with_or_without_a_length(ana):
    body = b" " * (MOST_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert "4 MiB" in refusal(ana.post(JOBS, content=content), 413)


def test_without_redis_callers_are_told_to_come_back(ana, acme, server):
    server.kill()
    assert "unreachable" in refusal(ana.get("/api/v1/status"), 503)
    assert str(server.socket) not in refusal(acme.post(JOBS, json={"handler": "echo"}), 503)
    assert (ana.get("/healthz").status_code, ana.get("/").status_code) == (503, 503)


def test_spending_is_grouped_by_several_fields(client_of, fleet):
    fleet.add(tenant="acme")
    fleet.settle(*fleet.claim(), cost="0.5")
    ana = client_of("ana")
    (row,) = ana.get("/api/v1/spend?by=tenant&by=provider").json()
    assert (row["tenant"], row["provider"], row["cost"]) == ("acme", "p", 0.5)
    assert "twice" in refusal(ana.get("/api/v1/spend?tenant=a&tenant=b"), 400)
