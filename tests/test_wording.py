"""Numbers as people read them."""

from math import inf

import pytest

from circuitaudit.wording import interval, number


@pytest.mark.parametrize(
    ("value", "threshold", "shown"),
    [
        (0.6996, 0.7, "0.6996"),
        (0.7004, 0.7, "0.7004"),
        (0.7, 0.7, "0.70"),
        (0.68, 0.7, "0.68"),
        (0.1046, 0.104, "0.105"),
        (0.825, 0.825, "0.825"),
        (-0.001, 0, "-0.001"),
        (-0.001, None, "0.00"),
    ],
)
def test_a_number_shows_which_side_of_its_threshold_it_is_on(value, threshold, shown):
    assert number(value, threshold) == shown


def test_so_do_the_ends_of_an_interval():
    assert interval(0.698, 0.81, 0.7) == "[0.698, 0.81]"
    assert interval(1.002, inf, 1) == "at least 1.002"
