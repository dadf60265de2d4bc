"""CI runs only some of the controls, and the code that the others tamper with goes on changing."""

import pytest

from tests.chaos.controls import MUST_CATCH
from tests.chaos.fleet import lay_out
from tests.chaos.run import Run


class Planted(Exception):
    pass


class Rehearsal:
    """A run that ends when its control has planted its mistakes and asks for anything else."""

    tamper = Run.tamper

    def __init__(self, folder):
        self.folder = folder

    def __getattr__(self, _):
        raise Planted


@pytest.mark.parametrize("control", MUST_CATCH)
def test_a_controls_mistakes_can_still_be_planted(control, tmp_path):
    lay_out(tmp_path)
    with pytest.raises(Planted):
        control(Rehearsal(tmp_path))


def test_no_control_hides_another_of_its_name():
    assert len({control.__name__ for control in MUST_CATCH}) == len(MUST_CATCH)
