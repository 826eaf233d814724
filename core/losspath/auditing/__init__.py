"""Detect faults in training data from its token ids and labels, without running a model."""
