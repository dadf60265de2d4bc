import json

from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.output import Stream


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    values=st.lists(st.text("ab", min_size=4, max_size=6), min_size=1, max_size=3),
    chunks=st.lists(st.text("ab ", max_size=7), max_size=10),
)
def test_no_secret_survives_however_the_output_is_cut(values, chunks):
    secrets = Secrets({f"KEY_{number}": value for number, value in enumerate(values)})
    shown = bytearray()
    stream = Stream(shown.extend, secrets)
    for chunk in chunks:
        stream.write(chunk.encode())
    stream.close()
    assert not any(value in shown.decode() for value in values)
    if not any(value in "".join(chunks) for value in values):
        assert shown.decode() == "".join(chunks)


def test_ordinary_output_is_not_held_back():
    shown = bytearray()
    Stream(shown.extend, Secrets({"KEY": "sk-123456"})).write(b"page 1 of 9\n")
    assert shown == b"page 1 of 9\n"


def test_switches_and_folders_are_not_secrets(tmp_path):
    secrets = Secrets({"DEBUG": "1", "OUT": str(tmp_path), "DB": "postgres://u:p@db"})
    assert secrets.mask(f"1 {tmp_path} postgres://u:p@db") == f"1 {tmp_path} ***"


def test_a_masked_result_is_still_json():
    masked = Secrets({"PIN_KEY": "1234"}).mask_json('{"pin": 1234, "n": 5, "text": "is 1234"}')
    assert json.loads(masked) == {"pin": "***", "n": 5, "text": "is ***"}
