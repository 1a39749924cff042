"""For the tests: recounts a pool or a ledger from its records."""
