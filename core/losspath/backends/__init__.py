"""`StepRecord` and the backends that produce it: numpy graph, PyTorch and precomputed logits."""
