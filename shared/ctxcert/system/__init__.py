"""Running as a service, and keeping state on disk."""
