import re

import pytest

from lowtide.base.errors import RedisUnavailable
from lowtide.jobs.worker.settlement import settle_call
from lowtide.store import Script, Store, keys, script
from lowtide.store.failures import ScriptError
from tests.support import ROOT

pytestmark = pytest.mark.new_server

LAYERS = [ROOT / name for name in ("admission", "jobs", "dispatcher", "lowtide")]


def files(pattern):
    return [path for layer in LAYERS for path in layer.rglob(pattern)]


@pytest.fixture
def write_script(tmp_path, monkeypatch):
    """Scripts of a layer `mine`, which may include the real libraries."""
    for name in ("store", "admission"):
        (tmp_path / name).symlink_to(ROOT / "lowtide" / name)
    (tmp_path / "mine/lua/lib").mkdir(parents=True)
    monkeypatch.setattr(script, "_PACKAGE", tmp_path)

    def write(body, library="", flags=""):
        (tmp_path / "mine/lua/lib/helper.lua").write_text(f"-- include store/base\n{library}")
        (tmp_path / "mine/lua/run.lua").write_text(f"#!lua{flags}\n-- include mine/helper\n{body}")
        return Script("mine/run")

    return write


def test_rules_can_be_reached_through_a_table(store, write_script):
    counting = write_script(
        """-- include admission/rules
        return reply(function()
          local count = 0
          for _, rule in ipairs({ pause, hold, breaker }) do
            if rule.check then count = count + 1 end
          end
          return count
        end)"""
    )
    assert store.run(counting) == 3


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("return nil + 1", "arithmetic"), ('call("HGET", "text", "x")', "WRONGTYPE")],
)
@pytest.mark.parametrize("rule", ["+fcall", "-fcall"])
def test_a_failing_script_names_its_file_and_line(store, write_script, statement, cause, rule):
    store.redis.execute_command("ACL", "SETUSER", "default", rule)
    store.redis.set("text", "x")
    failing = write_script("return reply(fail)", f"local function fail()\n  {statement}\nend")
    with pytest.raises(ScriptError, match=rf"mine/lua/lib/helper\.lua:3: .*{cause}") as raised:
        store.run(failing)
    assert not isinstance(raised.value, RedisUnavailable)
    assert "user_" not in str(raised.value)


def test_a_refusal_inside_a_script_is_the_servers(store, write_script):
    writing = write_script('return reply(function() return call("SET", "a", "b") end)')
    store.redis.execute_command("ACL", "SETUSER", "default", "-set")
    with pytest.raises(RedisUnavailable):
        store.run(writing)


COUNTING = "return reply(function() runs = runs + 1 return runs end)", "local runs = 0"


def test_a_script_is_defined_once_and_outlives_a_restart(store, server, write_script):
    counting = write_script(*COUNTING)
    assert [store.run(counting) for _ in range(3)] == [1, 2, 3]
    assert Store.connect(server.url).run_together([(counting, {})] * 2) == [4, 5]
    server.kill()
    server.start()
    assert [store.run(counting) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize(
    "refusal",
    [
        ("ACL", "SETUSER", "default", "-fcall"),
        ("ACL", "SETUSER", "default", "-@write"),
        ("CONFIG", "SET", "maxmemory", "1"),
    ],
)
def test_a_server_that_takes_no_function_gets_a_script(store, write_script, refusal):
    reading = write_script(*COUNTING, flags=" flags=no-writes")
    store.redis.execute_command(*refusal)
    assert store.run_together([(reading, {})] * 2) == [1, 1]
    store.redis.config_resetstat()
    assert [store.run(reading) for _ in range(3)] == [1, 1, 1]
    assert store.redis.info("commandstats")["cmdstat_evalsha"]["calls"] == 3


def test_two_versions_on_one_server_neither_take_turns_loading_nor_pile_up(store, write_script):
    versions = []
    for number in (1, 2):
        versions.append(write_script(f"return reply(function() return {number} end)"))
        assert store.run(versions[-1]) == number
    store.redis.config_resetstat()
    assert [store.run(version) for version in versions * 3] == [1, 2] * 3
    assert "cmdstat_function|load" not in store.redis.info("commandstats")
    assert len(store.redis.function_list()) == 1


def test_scripts_in_company_keep_their_order_when_only_the_second_is_loaded(fleet, store):
    fleet.apply()
    fleet.add()
    (claim,) = fleet.claim()
    calls = [settle_call([fleet.settlement(claim)]), (Script("jobs/unswept"), {})]
    store.run(*calls[1])
    store.redis.config_set("slowlog-log-slower-than", 0)
    store.run_together(calls)
    last = [entry["command"] for entry in store.redis.slowlog_get(200)]
    assert next(command for command in last if command.startswith(b"FCALL")).count(b"unswept")


def test_no_library_keeps_what_a_run_has_learnt():
    """A variable outside its functions is a constant, or is made anew for each run."""
    lasting = set()
    for path in files("lib/**/*.lua"):
        text = path.read_text()
        outside = re.sub(r"^(local )?function .*(?<! end)\n(.*\n)*?end$", "", text, flags=re.M)
        resets = " ".join(re.findall(r"at_start\(function\(\).*?end\)", text, re.S))
        for names, value in re.findall(r"^(?:  )?local (?!function)([\w, ]+)(.*)", outside, re.M):
            if re.search(r"per_run\(|once\(|cached\(", value) or path.name == "base.lua":
                continue
            for name in re.findall(r"\b[a-z]\w*", names):
                is_library = f"function {name}." in text
                if not is_library and not re.search(rf"\b{name}\b", resets):
                    lasting.add(f"{path.stem}: {name}")
    written_over = {"events: fields", "gathered: spare", "record: written", "record: deleted"}
    assert lasting - written_over == {"calendar: floor", "indexes: last_of"}  # These read nothing.


def test_storing_a_job_does_not_pay_for_the_code_that_ends_one():
    assert "function ending.finish(" in Script("jobs/settle").source
    assert "function ending.finish(" not in Script("jobs/enqueue").source


def test_scripts_name_only_keys_that_exist():
    named = {name for p in files("*.lua") for name in re.findall(r"\bKEY\.(\w+)", p.read_text())}
    assert named and named <= vars(keys).keys()


def test_no_key_is_spelt_anywhere_else():
    spelling = [p for p in files("*.[lp][uy]*") if p.suffix in (".lua", ".py")]
    spelling = [p for p in spelling if p.parent.name != "migrate"]  # It knows the old names.
    spelling = [
        p.name for p in spelling if re.search(r'"lowtide:(?!llm_score)[a-z]', p.read_text())
    ]
    assert spelling == ["keys.py"]
