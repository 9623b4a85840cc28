import pytest

from ctxcert_agent.wire.reply import Output, answer_of, ms_per_token, with_thinking_marked


def test_reasoning_left_in_the_text_is_not_the_answer():
    pieces = [Output(at, text) for at, text in enumerate(["<thi", "nk>1111</th", "ink>\n\n22", "22"])]

    marked = with_thinking_marked(pieces)

    assert (answer_of(marked), next(piece.at for piece in marked if not piece.thinking)) == ("2222", 2)


def test_reasoning_whose_opening_tag_was_in_the_template_is_not_the_answer():
    assert answer_of(with_thinking_marked([Output(0, "Not 2222.</think>\n"), Output(1, "1111")])) == "1111"


def test_output_that_was_held_back_does_not_look_fast():
    assert ms_per_token([Output(5.0, "a" * 99), Output(5.05, "a")], 100) == pytest.approx(50)
