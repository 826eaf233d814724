"""Compute the intermediate values of the LM head and the softmax, for display."""

import math
from typing import NamedTuple

import numpy as np

from losspath.autograd.objects import Vector
from losspath.autograd.parameters import Parameters
from losspath.ops.softmax import compute_exponentials
from losspath.scene.trace import Trace
from losspath.utils.arrays import Array


@np.errstate(all="ignore")
def compute_logit_terms(
    parameters: Parameters, hidden_state: Vector, token_id: int
) -> tuple[Array, float]:
    """Return the terms (d,) of the dot product for `token_id`, and their sum plus the bias."""
    terms = hidden_state.values * parameters.head[:, token_id]
    bias = 0 if parameters.bias is None else float(parameters.bias[token_id])
    return terms, float(terms.sum()) + bias


class SoftmaxIntermediates(NamedTuple):
    """The intermediate values of a numerically stable softmax over one row of logits."""

    scaled_logits: Array  # the logits (V,) divided by the temperature
    row_max: float  # the maximum of the scaled logits
    exp_sum: float  # the sum of the shifted exponentials

    def compute_token_terms(self, token_id: int) -> tuple[float, float]:
        """Return the scaled logit of `token_id` minus the row maximum, and its exponential."""
        shifted_logit = float(self.scaled_logits[token_id]) - self.row_max
        return shifted_logit, math.exp(shifted_logit)


@np.errstate(all="ignore")
def compute_softmax_intermediates(trace: Trace) -> SoftmaxIntermediates | None:
    """Return the softmax intermediates at the current position of `trace`.

    Return None if there is no distribution, or if an injected bug replaces the softmax.
    """
    if not (
        trace.logits and trace.distribution and trace.loss_head.is_unmodified_up_to("probabilities")
    ):
        return None
    scaled_logits = trace.activations["scaled"][0]
    row_max, _, exp_sum = compute_exponentials(scaled_logits)
    return SoftmaxIntermediates(scaled_logits, float(row_max[0]), float(exp_sum[0]))
