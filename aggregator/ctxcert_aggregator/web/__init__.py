"""The read-only dashboard, its JSON and the metrics, over HTTP."""
