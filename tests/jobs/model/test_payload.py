from lowtide.jobs.model import payload


def test_a_file_name_that_is_not_utf_8_survives_beside_other_text():
    args = ["caf\udce9.txt", "\\\udce9", "周报"]
    assert payload.decode(payload.encode("tasks.read", args, {})).args == args
