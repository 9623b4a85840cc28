"""The share of a certification's wall time in which the real engine works. Run from the checkout's root.

Busy time is the engine's own count of prefill and decode. Wall time runs from the launch of `ctxcert certify` to
its exit, with an empty state directory.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.one_host import busy_s, certify, demo_engine
from ctxcert_cli.demo.setup import DEMO_POLICY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenox", metavar="PATH", help="go through it, and not --raw")
    parser.add_argument("--tiers", default="512,1k")
    parser.add_argument("--level", choices=["quick", "full"], default="full")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    route = ["--contenox", options.contenox] if options.contenox else ["--raw"]
    ladder = ["--policy", DEMO_POLICY, "--tiers", options.tiers, "--level", options.level]
    with demo_engine(2048, options.threads) as url, tempfile.TemporaryDirectory() as state:
        done = certify(Path(state), "--url", url, *route, *ladder)
    busy, in_turns = busy_s(done.samples), sum(sample.turn_ms for sample in done.samples) / 1000
    runs = len(done.record["provenance"]["run_ids"])
    print(done.record["summary"])
    print(f"Busy for {busy:.1f} of {done.wall_s:.1f} s: {busy / done.wall_s:.1%}.")
    print(f"The rest: {in_turns - busy:.1f} s within {len(done.samples)} turns, and", end=" ")
    print(f"{done.wall_s - in_turns:.1f} s between them, with the start of ctxcert and of {runs} workers.")


if __name__ == "__main__":
    main()
