"""Differentiable ops. Each has a forward pass, a backward pass and a scalar reference."""
