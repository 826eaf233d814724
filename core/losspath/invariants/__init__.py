"""Invariant checks. Each compares the production code with an independent computation."""
