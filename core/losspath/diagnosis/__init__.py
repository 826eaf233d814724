"""Findings about logits and targets, and the cause of a reported loss."""
