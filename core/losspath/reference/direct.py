"""Reference implementations of the ops, which must share no code with the ops that they check."""

import math

import numpy as np

from losspath.autograd.category import Morphism, Product
from losspath.autograd.criterion import DEFAULT_CRITERION, Criterion
from losspath.autograd.objects import Distribution, Logits, Loss, TokenId
from losspath.autograd.parameters import Parameters
from losspath.utils.arrays import Array, make_read_only
from losspath.utils.errors import OutOfRange


@np.errstate(all="ignore")
def _compute_log_softmax(logits: Array, temperature: float) -> Array:
    """Return the log-softmax of `logits / temperature` over the last axis, in float64.

    Subtracts the maximum and uses exp2. The maximum's term, which is 1, is added by log1p.
    """
    if logits.ndim > 1:
        return np.stack([_compute_log_softmax(row, temperature) for row in logits])
    max_index = logits.argmax()
    shifted_logits: Array = logits - np.float64(logits[max_index])
    if temperature != 1:
        shifted_logits /= temperature
    exp_logits = shifted_logits * math.log2(math.e)
    np.exp2(exp_logits, out=exp_logits)
    exp_logits[max_index] = 0
    shifted_logits -= math.log1p(exp_logits.sum())
    return shifted_logits


def compute_direct_distribution(logits: Array, temperature: float) -> Distribution:
    """Return the softmax of `logits / temperature` over the last axis."""
    log_probs = _compute_log_softmax(logits, temperature)
    return Distribution(make_read_only(np.exp(log_probs)), make_read_only(log_probs))


@np.errstate(all="ignore")
def compute_direct_logits(
    hidden_state: Array, parameters: Parameters, soft_cap: float = 0.0
) -> Array:
    """Return the logits (..., vocab) of `hidden_state` (..., d), without BLAS.

    A nonzero `soft_cap` is applied through exp instead of tanh.
    """
    logits = np.einsum("...d,dv->...v", hidden_state.astype(parameters.head.dtype), parameters.head)
    if parameters.bias is not None:
        logits = logits + parameters.bias
    if soft_cap:
        logits = soft_cap - 2 * soft_cap / (np.exp(2 * logits.astype(np.float64) / soft_cap) + 1)
    return np.asarray(logits)


@np.errstate(all="ignore")
def compute_direct_norm(
    residual: Array, gain: Array, bias: Array | None, epsilon: float, subtracts_mean: bool
) -> Array:
    """Return the LayerNorm (if `subtracts_mean`) or RMSNorm of `residual` (d,), in float64."""
    x = residual.astype(np.float64)
    if subtracts_mean:
        normalized = (x - x.mean()) / math.sqrt(x.var() + epsilon)
    else:
        normalized = x / math.sqrt(np.mean(x**2) + epsilon)
    return np.asarray(gain * normalized + (0 if bias is None else bias))


@np.errstate(all="ignore")
def compute_direct_hidden_state(context_ids: list[int], parameters: Parameters) -> Array:
    """Return the MLP's hidden state (d,), summing over the tokens in `context_ids`."""
    weights = parameters.named
    embeddings = np.take(parameters.embedding, context_ids, axis=0)
    up_weight = weights["up.weight"].reshape(*embeddings.shape, -1).astype(np.float64)
    preactivations = np.einsum("cd,cdh->h", embeddings, up_weight) + weights["up.bias"]
    activations = (preactivations + np.abs(preactivations)) / 2
    return np.asarray(
        np.einsum("h,hd->d", activations, weights["down.weight"]) + weights["down.bias"]
    )


class DirectPredict(Morphism[TokenId, Distribution], label="direct"):
    """The bigram's embedding, LM head and softmax as a single morphism."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def apply(self, value: TokenId) -> Distribution:
        """Return the next-token distribution for each token id in `value`."""
        try:
            embeddings = np.take(self.parameters.embedding, value.values, axis=0)
        except IndexError:
            raise OutOfRange(
                f"Token id {value.values.max()} is out of range for an embedding "
                f"with {len(self.parameters.embedding)} rows."
            ) from None
        return compute_direct_distribution(compute_direct_logits(embeddings, self.parameters), 1.0)


@np.errstate(over="ignore")
def compute_direct_loss(
    log_probs: Array, target: TokenId | Distribution, criterion: Criterion = DEFAULT_CRITERION
) -> float:
    """Return the loss of `log_probs` (vocab,) for `target` under `criterion`; may be infinite."""
    loss_name, class_weights, smoothing = criterion
    if isinstance(target, TokenId) and criterion.is_default:
        return 0.0 - float(log_probs[target.index])
    if isinstance(target, TokenId):
        target_ids = np.array([target.index])
        target_probs = np.ones(1)
    else:
        target_ids = np.flatnonzero(target.values)
        target_probs = target.values[target_ids]
    nll = (
        -log_probs
        if class_weights is None
        else np.where(class_weights, -log_probs, 0) * class_weights
    )
    terms = nll[target_ids] + (np.log(target_probs) if loss_name == "kl" else 0)
    target_loss = 0.0 + float(np.einsum("i,i", target_probs, terms))
    if not smoothing:
        return target_loss
    return float(np.average([target_loss, nll.mean()], weights=[1 - smoothing, smoothing]))


def compute_fused_loss(
    logits: Logits,
    target: TokenId | Distribution,
    temperature: float = 1.0,
    criterion: Criterion = DEFAULT_CRITERION,
) -> float:
    """Return the loss of `logits` (vocab,) for `target`, without computing probabilities."""
    return compute_direct_loss(_compute_log_softmax(logits.values, temperature), target, criterion)


class FusedCrossEntropy(Morphism[Product[Logits, TokenId], Loss], label="fused"):
    """Cross-entropy from logits without an intermediate `Distribution`, as in PyTorch."""

    def apply(self, value: Product[Logits, TokenId]) -> Loss:
        """Return the negative log-probability of each target id in `value.second`."""
        log_probs = _compute_log_softmax(value.first.values, 1.0)
        target_ids = value.second.values
        try:
            return Loss(-np.take_along_axis(log_probs, target_ids[..., None], -1)[..., 0])
        except IndexError:
            raise OutOfRange(
                f"Target id {target_ids.max()} is out of range for {log_probs.shape[-1]} logits."
            ) from None
