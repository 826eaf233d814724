"""Two models, or two sets of logits, on the same data."""
