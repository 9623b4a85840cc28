"""`ctxcert agent`: joining a fleet, and serving it."""
