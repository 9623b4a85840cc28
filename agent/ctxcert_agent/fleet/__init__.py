"""What makes the agent a service: its config file, its link, its spool, and its care for live users."""
