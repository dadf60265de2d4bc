import pytest
from pydantic import ValidationError

from lowtide.dispatcher.keys import source_keys

WESTERN = "- [ ] Relire les résumés\n".encode("cp1252")  # It is valid GB18030 too.
RIGHT = "Relire les résumés"


@pytest.fixture(params=["gb18030", "koi8-r"])
def misread(request, todo):
    """Polls once in a wrong encoding."""

    def poll():
        todo.dispatch(encoding=request.param)
        assert todo.verdicts() and RIGHT not in todo.verdicts()

    return poll


def test_a_job_that_waits_gets_the_text_as_it_is_now_read(todo, misread):
    todo.path.write_bytes(WESTERN)
    misread()
    (job_id,) = todo.store.redis.hkeys(source_keys("todo")["ledger"])
    todo.dispatch()
    assert todo.job_of(RIGHT).id == job_id.decode()
    assert todo.run_all() == [RIGHT]


@pytest.mark.parametrize("ends_first", [False, True])
@pytest.mark.parametrize("state", ["succeeded", "failed", "unknown"])
def test_a_started_task_does_not_run_again_in_another_encoding(todo, misread, state, ends_first):
    todo.path.write_bytes(WESTERN)
    misread()
    (claim,) = todo.claim()
    todo.path.write_bytes(WESTERN + "- [ ] À côté\n".encode("cp1252"))  # This is no GB18030.
    todo.dispatch(times=int(not ends_first))
    todo.settle(claim, state)
    assert todo.run_all() + todo.run_all() == ["À côté"]
    first, note, *_ = todo.path.read_text("cp1252").splitlines()
    assert first == f"- [{'x' if state == 'succeeded' else ' '}] {RIGHT}"
    assert note.startswith(f"  > lowtide: {state}")


def test_other_notes_in_another_encoding_are_no_edit_but_an_edit_is(todo, misread):
    todo.path.write_bytes("- [ ] fail\n  résumés\n".encode("cp1252"))
    misread()
    todo.work()
    assert todo.run_all() == []
    todo.path.write_bytes(todo.path.read_bytes() + b"  again\n")
    assert todo.run_all() == ["fail\n\nrésumés\nagain"]


def test_a_misread_file_may_be_saved_as_utf_8_while_a_line_is_cut(todo, misread):
    todo.path.write_bytes(WESTERN)
    misread()
    todo.claim()
    todo.write("# Nothing\n")
    todo.dispatch()
    todo.write(WESTERN.decode("cp1252"))
    assert todo.run_all() == []
    assert todo.verdicts() == {RIGHT: "running"}


def test_naming_the_encoding_runs_nothing_again(todo):
    todo.path.write_bytes("- [ ] Отчёт fail\n".encode("koi8-r"))
    assert len(todo.run_all()) == 1
    todo.settings["encoding"] = "KOI8-R"
    assert todo.run_all() == []
    assert todo.verdicts() == {"Отчёт fail": "failed"}


def test_an_unknown_encoding_is_refused_in_the_settings(todo):
    with pytest.raises(ValidationError, match="'klingon' is not an encoding"):
        todo.all_settings(encoding="klingon")


@pytest.mark.parametrize(
    ("before", "codec"),
    [
        ("\ufeff- [ ] a\n- [ ] b\n", "utf-16-be"),
        ("- [ ] a\n\0- [ ] b\n", "utf-8"),
        ("- [ ] a\0\n- [ ] b\n", "utf-8"),
    ],
)
def test_a_mark_or_a_nul_hides_no_task_and_stays(todo, before, codec):
    todo.path.write_bytes(before.encode(codec))
    assert todo.run_all() == ["a", "b"]
    lines = todo.path.read_bytes().decode(codec).splitlines(keepends=True)
    assert "".join(lines[::2]) == before.replace("[ ]", "[x]")


def test_an_ascii_file_is_written_to_as_utf_8(todo):
    todo.write("- [ ] a\n")
    with todo.source().throwaway("写周报"):
        assert "写周报" in todo.read()


def test_a_file_that_would_not_be_written_back_as_it_is_stays_untouched(todo):
    before = b"- [ ] \x87\x90\n"  # cp932 has two codes for this character.
    todo.path.write_bytes(before)
    todo.settings["encoding"] = "cp932"
    assert todo.run_all() == ["≒"]
    assert todo.path.read_bytes() == before
