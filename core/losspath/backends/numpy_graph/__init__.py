"""The backend that evaluates a graph of numpy ops: the trainable models and checkpoints."""
