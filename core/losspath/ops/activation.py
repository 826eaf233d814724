"""Elementwise activation functions. The output has the shape of the input."""

import math

import numpy as np

from losspath.autograd.op import Gradients, Index, Op
from losspath.utils.arrays import Array

_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
_GELU_CUBIC_COEFFICIENT = 0.044715


def _apply_shifted_tanh(x: Array) -> Array:
    """Overwrite `x` with (1 + tanh(x)) / 2, which is sigmoid(2x) without an overflowing exp."""
    np.tanh(x, out=x)
    x *= 0.5
    x += 0.5
    return x


class TanhGelu(Op):
    """Apply the tanh approximation of GELU that GPT-2 uses."""

    def _compute_gate(self, x: Array) -> Array:
        """Return the approximate standard normal CDF of `x`."""
        polynomial = x * x
        polynomial *= _GELU_CUBIC_COEFFICIENT * _SQRT_2_OVER_PI
        polynomial += _SQRT_2_OVER_PI
        polynomial *= x
        return _apply_shifted_tanh(polynomial)

    def forward(self, x: Array) -> Array:
        """Return the approximate GELU of `x`."""
        gate = self._compute_gate(x)
        gate *= x
        return gate

    def backward(self, gradient: Array, output: Array, x: Array) -> Gradients:
        """Return the gradient function for `x`."""

        def compute_grad_x() -> Array:
            gate = self._compute_gate(x)
            grad_x = x * x
            grad_x *= 6 * _GELU_CUBIC_COEFFICIENT * _SQRT_2_OVER_PI
            grad_x += 2 * _SQRT_2_OVER_PI
            grad_x *= output
            grad_x *= 1 - gate
            grad_x += gate
            grad_x *= gradient
            return np.asarray(grad_x)

        return (compute_grad_x,)

    def compute_reference_element(self, index: Index, x: Array) -> float:
        """Return the approximate GELU of `x[index]`."""
        value = float(x[index])
        return value * (1 + math.tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3))) / 2


class Gelu(Op):
    """Apply GELU: x · Φ(x), where Φ is the standard normal CDF."""

    def _compute_normal_cdf(self, x: Array) -> Array:
        """Return Φ(x) by Abramowitz and Stegun's formula 7.1.26, because numpy has no erf.

        The formula's error of 1.5e-7 is about the precision of float32.
        """
        t = 1 / (1 + 0.3275911 / math.sqrt(2) * np.abs(x))
        high_order_terms = 1.421413741 + t * (-1.453152027 + t * 1.061405429)
        series = t * (0.254829592 + t * (-0.284496736 + t * high_order_terms))
        tail_probability = 0.5 * series * np.exp(-0.5 * x * x)
        return np.asarray(np.where(x < 0, tail_probability, 1 - tail_probability))

    def forward(self, x: Array) -> Array:
        """Return x · Φ(x)."""
        return np.asarray(x * self._compute_normal_cdf(x))

    def backward(self, gradient: Array, output: Array, x: Array) -> Gradients:
        """Return the gradient function for `x`."""

        def compute_grad_x() -> Array:
            density_term = x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
            return np.asarray(gradient * (self._compute_normal_cdf(x) + density_term))

        return (compute_grad_x,)

    def compute_reference_element(self, index: Index, x: Array) -> float:
        """Return the GELU of `x[index]`, computed with `math.erf`."""
        return float(x[index]) * (1 + math.erf(float(x[index]) / math.sqrt(2))) / 2


class Relu(Op):
    """Apply ReLU: max(x, 0)."""

    def forward(self, x: Array) -> Array:
        """Return max(x, 0)."""
        zeros = np.zeros_like(x)  # np.maximum is several times slower with a scalar operand.
        return np.asarray(np.maximum(x, zeros, out=zeros))

    def backward(self, gradient: Array, output: Array, x: Array) -> Gradients:
        """Return the gradient function for `x`."""
        return (lambda: gradient * (x > 0),)

    def compute_reference_element(self, index: Index, x: Array) -> float:
        """Return the ReLU of `x[index]`."""
        return max(0.0, float(x[index]))


class Silu(Op):
    """Apply SiLU: x · sigmoid(x)."""

    def forward(self, x: Array) -> Array:
        """Return x · sigmoid(x)."""
        gate = _apply_shifted_tanh(x * 0.5)
        gate *= x
        return gate

    def backward(self, gradient: Array, output: Array, x: Array) -> Gradients:
        """Return the gradient function for `x`."""
        gate = _apply_shifted_tanh(x * 0.5)
        return (lambda: gradient * (gate + output * (1 - gate)),)

    def compute_reference_element(self, index: Index, x: Array) -> float:
        """Return the SiLU of `x[index]`."""
        return float(x[index]) / (1 + math.exp(min(700.0, -float(x[index]))))


class SoftCap(Op):
    """Bound values to ±`cap` with cap · tanh(x / cap), which is nearly the identity near 0."""

    def __init__(self, cap: float) -> None:
        self.cap = cap

    def forward(self, x: Array, out: Array | None = None) -> Array:
        """Return the soft-capped `x`, written to `out` if provided. `out` may alias `x`."""
        capped: Array = np.divide(x, self.cap, out=out)
        np.tanh(capped, out=capped)
        capped *= self.cap
        return capped

    def compute_derivative(self, output: Array) -> Array:
        """Return the elementwise derivative, computed from the op's `output`."""
        return np.asarray(1 - (output / self.cap) ** 2)

    def backward(self, gradient: Array, output: Array, x: Array) -> Gradients:
        """Return the gradient function for `x`."""
        return (lambda: gradient * self.compute_derivative(output),)

    def compute_reference_element(self, index: Index, x: Array) -> float:
        """Return the soft-capped `x[index]`."""
        return self.cap * math.tanh(float(x[index]) / self.cap)


ACTIVATIONS: dict[str, Op] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), TanhGelu()),
    "gelu": Gelu(),
    "relu": Relu(),
    **dict.fromkeys(("silu", "swish"), Silu()),
}
"""Activation functions, keyed by their names in a checkpoint's config."""


UNCAPPED = "logits.uncapped"
"""The name of the LM head's output, in a model that applies SoftCap to get its logits."""
