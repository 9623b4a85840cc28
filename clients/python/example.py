"""Ask what context a server may advertise for a model:

python clients/python/example.py --digest "$(sha256sum model.gguf | cut -d' ' -f1)"
"""

import argparse
import sys

import ctxcert


def seconds(text: str) -> float:
    return float(text.removesuffix("s"))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--digest", required=True, help="the SHA-256 of the weights")
    parser.add_argument("--backend", default="modeld", help="the kind of server")
    parser.add_argument("--profile", default="", help="the latency tier, where there are several")
    parser.add_argument("--users", type=int, default=1, help="the number of people to be served at once")
    parser.add_argument("--socket", help="the agent's socket")
    parser.add_argument("--identity", help="a login's folder, to ask the aggregator instead")
    parser.add_argument("--node", default="", help="the host")
    parser.add_argument("--keys", help="the signing keys to trust")
    parser.add_argument("--memory", help="a file for the sequence numbers seen")
    parser.add_argument("--max-age", type=seconds, help="the oldest statement to accept, such as 120s")
    given = parser.parse_args(argv)

    client = ctxcert.Client(
        socket=given.socket,
        identity=given.identity,
        node=given.node,
        keys=given.keys,
        memory=given.memory,
        max_age_s=given.max_age,
    )
    advice = client.context(given.digest, backend=given.backend, latency_tier=given.profile, users=given.users)
    print(f"{advice.tokens} {advice.state}: {advice.reason}")
    if advice.warm and advice.cold:
        print(f"first output in {advice.warm.first_output_ms:.0f} ms warm, {advice.cold.first_output_ms:.0f} ms cold")
    if advice.scope:
        print(f"{advice.tokens - advice.scope.output_tokens} tokens are left for the prompt")
    if advice.tokens and advice.age_s is not None:
        print(f"stated to be current {advice.age_s:.0f} s ago")
    return 0 if advice.tokens else 1


if __name__ == "__main__":
    sys.exit(main())
