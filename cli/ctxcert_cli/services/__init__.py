"""The agent and the aggregator as systemd services. `files` links to the units and examples that the wheel carries."""
