"""CI runs only some of the controls, and the code that the others tamper with goes on changing."""

import pytest

from tests.chaos import __main__ as harness
from tests.chaos.fleet import lay_out


@pytest.mark.parametrize("control", ["muddled", "careless", "miscounted"])
def test_a_controls_mistakes_can_still_be_planted(control, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "run_trial", lambda *_, **__: "planted")
    lay_out(tmp_path)
    assert harness.TRIALS[control](harness.Run(None, tmp_path, 0, True, 0)) == "planted"
