"""Asks the Python client about the scripted model, and prints its advice as JSON.

It runs as a process of its own, so that it can have another clock or another version of ctxcert.
The one argument is the keywords of `Client`, as JSON.
"""

import json
import sys

import ctxcert

client = ctxcert.Client(timeout_s=60, **json.loads(sys.argv[1]))
advice = client.context("sha256:00", backend="llama-server")
answer = {
    "tokens": advice.tokens,
    "state": advice.state,
    "reason": advice.reason,
    "sequence": advice.record.sequence if advice.record else None,
    "picked": [each.model for each in client.pick(1024).serving],
    "module": ctxcert.__file__,
}
print(json.dumps(answer))
