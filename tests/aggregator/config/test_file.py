"""The addresses and ports that follow from the aggregator's config."""

import pytest
from pydantic import ValidationError

from ctxcert_aggregator.config.file import AggregatorConfig


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"address": "certs.example.net"}, "[::]:1"),
        ({"address": "localhost"}, "127.0.0.1:1"),
        ({"address": "127.0.0.2"}, "127.0.0.2:1"),
        ({"address": "[::1]:7000"}, "[::1]:1"),
        ({"address": "localhost", "listen": "0.0.0.0"}, "0.0.0.0:1"),
    ],
)
def test_only_a_loopback_address_keeps_the_aggregator_off_other_interfaces(settings, bound):
    assert AggregatorConfig(**settings).listen_address(1) == bound


def test_the_join_port_is_the_next_one_unless_it_is_set():
    assert AggregatorConfig(address="a:7000").ports == (7000, 7001)
    assert AggregatorConfig(address="a:7000", join_port=80).ports.join == 80


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"address": "a:7000", "join_port": 7000}, "must be another port"),
        ({"address": "a:65535"}, "must be another port"),
        ({"address": "a", "replicas": ["a", "b"]}, "need a `database`"),
        ({"address": "0.0.0.0"}, "must name this host"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(ValidationError, match=words):
        AggregatorConfig(**settings)
