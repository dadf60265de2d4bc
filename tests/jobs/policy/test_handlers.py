import pytest
from pydantic import TypeAdapter, ValidationError

from lowtide.jobs.policy.handlers import Handler

read = TypeAdapter(Handler).validate_python


@pytest.mark.parametrize(
    "table",
    [
        {"kind": "command", "argv": ["./a.sh"], "timeout": "1h", "cost": 0.05, "env": ["KEY"]},
        {"kind": "python", "function": "app.jobs:ocr", "workspace": "notes"},
        {"kind": "agent", "agent": "dsh", "workspace": "~/notes"},
    ],
)
def test_a_handler_survives_publishing(table):
    handler = read(table, context={"base": "/etc/tide"})
    assert read(handler.model_dump(mode="json", by_alias=True)) == handler


def test_a_workspace_is_relative_to_the_settings_and_gives_the_lock():
    def handler(workspace):
        table = {"kind": "command", "argv": ["a"], "workspace": workspace}
        return read(table, context={"base": "/etc/tide"})

    assert (handler("../notes/").workspace, handler("~/x").workspace) == ("/etc/notes", "~/x")
    assert handler("../notes/").lock == handler("/etc/notes").lock != handler("~/x").lock
    assert handler(None).lock is None


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"kind": "comand"}, "Did you mean 'command'"),
        ({"argv": ["a"]}, "needs a `kind`"),
        ({"kind": "command", "argv": "a b"}, "one item for each word"),
        ({"kind": "command", "argv": []}, "name a program"),
        ({"kind": "command", "argv": ["a"], "env": ["KEY=1"]}, "name of a variable"),
        ({"kind": "function", "function": "ocr"}, "not a dotted path"),
        ({"kind": "agent", "agent": "claud"}, "Did you mean 'claude'"),
    ],
)
def test_mistakes_get_advice(table, advice):
    with pytest.raises(ValidationError, match=advice):
        read(table)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"repo": "a", "workspace": "b"}, "leave `workspace` out"),
        ({"max_unreviewed": 3}, "`max_unreviewed` needs a `repo`"),
        ({"repo": "a", "publish_env": ["KEY"]}, "needs a command in `publish`"),
        ({"repo": "a", "base": "--upload-pack=x"}, "base"),
        ({"repo": " "}, "name a folder"),
        ({"check": "make test"}, "one item for each word"),
    ],
)
def test_settings_for_a_repository_that_cannot_work_are_refused(settings, error):
    with pytest.raises(ValidationError, match=error):
        read({"kind": "agent", "agent": "dsh", **settings})
