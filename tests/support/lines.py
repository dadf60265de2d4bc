"""Reads the lines straight from their keys, to check the scripts' own account of them."""

from lowtide.store import keys


def read_lines(store):
    """Member -> the scope of its line. Asserts that each is in exactly one, as the hash says."""
    redis = store.redis
    names = [key.decode() for key in redis.keys("lowtide:l[ai]ne*")]
    with redis.pipeline(transaction=False) as pipeline:
        for name in names:
            pipeline.zrange(name, 0, -1, withscores=True)
        sets = {
            name: {member.decode(): score for member, score in found}
            for name, found in zip(names, pipeline.execute(), strict=True)
        }

    def under(prefix):
        return {
            name.removeprefix(prefix): got for name, got in sets.items() if name.startswith(prefix)
        }

    heads = {lane: min(jobs.values()) for lane, jobs in under(keys.LANE).items()}
    placed = {
        member.decode(): place.decode().split(" ")[1]
        for key in (keys.PLACED, keys.PLACED_JOBS)
        for member, place in redis.hgetall(key).items()
    }
    standing, lines = [], under(keys.LINE)
    for name, members in lines.items():
        prefix, scope, *group = name.split(" ")
        if not group:
            assert all(f"{name} {group}" in lines for group in members)
            assert scope == "ready" or scope in sets[keys.LINES + prefix]
            continue
        assert group[0] in lines[f"{prefix} {scope}"]
        for member, seq in members.items():
            standing.append((member, scope))
            job_id, _, lane = member.rpartition(" ")
            assert job_id not in sets.get(keys.LANE + lane, ()) if job_id else seq == heads[lane]
    for prefix, scopes in under(keys.LINES).items():
        assert all(f"{prefix} {scope}" in lines for scope in scopes)
    assert sorted(standing) == sorted((dict.fromkeys(heads, "ready") | placed).items())
    return dict(standing)
