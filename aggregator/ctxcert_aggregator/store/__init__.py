"""Everything that the aggregator remembers. No SQL leaves this package.

Each table is written by one module, which has the table's name: `jobs`, `runs`, `records` and so on. `keys` writes
`signing_keys`, and `policy` writes `profiles`. Any module may read any table. The other modules hold transactions that
span tables: they read rows, ask `rules` what to do, and call the writers.
"""
