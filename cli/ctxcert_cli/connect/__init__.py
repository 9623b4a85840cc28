"""Finding state on this host, and reaching the store or the service that it belongs to."""
