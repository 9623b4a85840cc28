"""How often the whole ladder is wrong, by seeded simulation against the real judge. Run from the checkout's root."""

import argparse

from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from tests.support.simulator import Model, agentic, missing, share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ladders", type=int, default=300)
    ladders = parser.parse_args().ladders
    one, four = agentic(1, quality=False), agentic(4, quality=False)
    steady, falling = Model(right=lambda *_: 0.9), Model(right=lambda tier, _: 0.65 if tier else 0.95)
    for name, rate in {
        "misses 5% of turns, one tier: passes": lambda: share(ladders, missing(0.05), one),
        "misses 5% of turns, four tiers: some tier passes": lambda: share(ladders, missing(0.05), four),
        "misses 0.5% of turns, one tier: passes": lambda: share(ladders, missing(0.005), one),
        "scores 0.9 everywhere, six tiers: stopped": lambda: (
            1 - share(ladders, steady, agentic(6), 131072, LEVEL_QUICK)
        ),
        "scores 0.95 short and 0.65 at a tier: passes": lambda: share(ladders, falling, agentic(1), level=LEVEL_QUICK),
    }.items():
        print(f"{name} {rate():.1%}", flush=True)


if __name__ == "__main__":
    main()
