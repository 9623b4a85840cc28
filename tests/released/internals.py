"""Every name that these tests take from ctxcert's internals. When a module moves, only this file follows."""

from ctxcert.text.toml import load_toml
from ctxcert_agent.config import AgentFile
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.policy.file import PolicyFile, load_policy
from ctxcert_cli.main import cli

__all__ = ["CONFIG_MODELS", "cli", "load_policy", "load_toml"]

CONFIG_MODELS = {"agent.toml": AgentFile, "aggregator.toml": AggregatorConfig, "policy.toml": PolicyFile}
