"""Addresses as operators write them."""

import pytest

from ctxcert.rpc.addresses import normal_address


@pytest.mark.parametrize(("text", "normal"), [(" Host ", "host:7461"), ("h:1", "h:1"), ("[::1]", "[::1]:7461")])
def test_an_address_gets_the_default_port(text, normal):
    assert normal_address(text) == normal


@pytest.mark.parametrize("text", ["", "h:0", "h:99999", "h:x", "::1", "[::1", "https://h", "me@h", "h?x", "a b"])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="is not an address"):
        normal_address(text)
