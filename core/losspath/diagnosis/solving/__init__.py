"""Search for a reported loss among combinations of loss variants, reductions and transforms."""
