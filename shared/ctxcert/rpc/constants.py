"""Fixed values that both ends of a connection use."""

from datetime import timedelta

# The aggregator is known by its CA and this name, so that it can move to any address.
SERVER_NAME = "aggregator.ctxcert.invalid"
CLOCK_TOLERANCE_S = 60  # how far a node's clock may be from the aggregator's before that is reported
# A clock that is further behind takes every statement, which is up to 10 s old, for one from the future.
BEHIND_TOLERANCE_S = 15
CA_WARNING = timedelta(days=180)  # how long before the CA ends that is reported. A rotation waits for every member
USER_KEY = "ctxcert-user"  # metadata on the local socket: whom the audit log should name
