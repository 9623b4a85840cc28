"""Page tokens."""

import base64

import pytest

from ctxcert.answers import paging
from ctxcert.errors import ConfigError
from ctxcert.v1.answer_pb2 import Answer


def token(text):
    return base64.urlsafe_b64encode(text.encode()).decode()


def test_a_token_names_the_last_answer():
    last = Answer(node="a", model="m", latency_tier="agentic", cell_id="c")

    assert paging.token_after(last) == token('["a", "m", "agentic", "c"]')
    assert paging.read_token(paging.token_after(last)) == paging.position_of(last)
    assert paging.read_token("") < paging.position_of(last)


@pytest.mark.parametrize("bad", ["!", "é", token('"abcd"'), token('["a"]'), token('["a", "m", "p", 4]')])
def test_any_other_token_is_refused(bad):
    with pytest.raises(ConfigError, match="page_token"):
        paging.read_token(bad)
