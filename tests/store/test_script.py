import re

import pytest

from lowtide.base.errors import RedisUnavailable
from lowtide.store import Script, keys, script
from lowtide.store.failures import ScriptError
from tests.support import ROOT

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

    def write(body, library=""):
        (tmp_path / "mine/lua/lib/helper.lua").write_text(f"-- include store/base\n{library}")
        (tmp_path / "mine/lua/run.lua").write_text(f"#!lua\n-- include mine/helper\n{body}")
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
def test_a_failing_script_names_its_file_and_line(store, write_script, statement, cause):
    store.redis.set("text", "x")
    failing = write_script("return reply(fail)", f"local function fail()\n  {statement}\nend")
    with pytest.raises(ScriptError, match=rf"mine/lua/lib/helper\.lua:3: .*{cause}") as raised:
        store.run(failing)
    assert not isinstance(raised.value, RedisUnavailable)
    assert "user_script" not in str(raised.value)


def test_a_refusal_inside_a_script_is_the_servers(store, write_script):
    writing = write_script('return reply(function() return call("SET", "a", "b") end)')
    store.redis.execute_command("ACL", "SETUSER", "default", "-set")
    with pytest.raises(RedisUnavailable):
        store.run(writing)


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
