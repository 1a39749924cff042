"""The memory report, from a real card's snapshot or from a live ledger. Nothing here imports torch."""
