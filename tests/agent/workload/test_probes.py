import pytest

from ctxcert_agent.workload.probes import number_in, probe_digest


@pytest.mark.parametrize(
    ("answer", "number"),
    [
        ("It is 4821.", 4821),
        ("4,821", 4821),
        ("1111 or 4821", 1111),
        ("48210", None),
        ("1,004,821", None),
        ("12", None),
    ],
)
def test_an_answer_is_its_first_four_digit_number(answer, number):
    assert number_in(answer) == number


def test_the_probe_digest_is_that_of_release_0_2_0():
    """It is part of a cell's id, so a change makes every certificate stale."""
    assert probe_digest() == "sha256:286c5819dac85a203462b4bb072e3487155300b02593d0f9f08e4fc1b658f126"
