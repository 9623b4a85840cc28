"""`ctxcert certs`."""
