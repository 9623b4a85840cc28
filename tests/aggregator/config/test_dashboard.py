"""The dashboard's settings."""

import pytest

from ctxcert.errors import ConfigError
from ctxcert.text.toml import load_toml
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.config.file import AggregatorConfig


def test_a_config_that_would_expose_the_fleet_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text('address = "a"\n[dashboard]\nlisten = "0.0.0.0"\n')
    (tmp_path / "empty").touch()

    with pytest.raises(ConfigError, match=r"line 2: dashboard: other hosts can reach 0.0.0.0, so set token_file"):
        load_toml(tmp_path / "a.toml", AggregatorConfig)
    with pytest.raises(ConfigError, match="must hold one token of at least 16"):
        DashboardSettings(token_file=str(tmp_path / "empty")).token()
