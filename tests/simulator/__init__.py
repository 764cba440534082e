"""A seeded cohort in memory, which drives the coordinator and its agents through faults, and checks them at each event.

Each rank's "model" is the set of positions that it has stepped. A round unites the sets of the weighted ranks, so
the committed model shows whether each position went in exactly once, whatever the ledger says.
"""
