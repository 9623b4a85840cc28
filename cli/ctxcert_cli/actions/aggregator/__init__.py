"""`ctxcert aggregator`: setting one up, running it, and backing it up."""
