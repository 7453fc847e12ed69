"""Programs and scripts that were written against a release still find what they call."""

import pytest

from paged_quant.tests.released import surface
from paged_quant.tests.released.releases import RELEASES, label, recorded

each_release = pytest.mark.parametrize("release", RELEASES, ids=label)


def test_the_releases_are_recorded():
    assert {"d85cd24", "301aa56"} <= set(map(label, RELEASES))


@each_release
def test_its_python_names_take_the_same_calls(release):
    assert surface.losses(recorded(release / "python.json"), surface.python_names()) == []


@each_release
def test_its_commands_and_flags_remain(release):
    assert surface.losses(recorded(release / "command_line.json"), surface.command_line()) == []


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        ("(a, b=1, d=0, *, c=2, e=0)", True),
        ("(a=0, b=1, c=2)", True),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=3, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(a, b=1)", False),
    ],
)
def test_which_changes_of_a_function_count_as_losses(later, is_kept):
    assert (surface.losses("(a, b=1, *, c=2)", later) == []) == is_kept
