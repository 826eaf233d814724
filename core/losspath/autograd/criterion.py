"""The loss configuration that the graph ops and the reference implementation share."""

from typing import NamedTuple

from losspath.utils.arrays import Array

LOSSES = {"ce": "cross-entropy", "kl": "KL divergence", "bce": "binary cross-entropy"}
"""The display name of each loss kind."""
LOSS_NAMES = {"cross-entropy": "ce"} | {name: name for name in LOSSES}
"""The loss kind for each accepted option value."""


class Criterion(NamedTuple):
    """A loss kind, with its optional class weights and label smoothing."""

    loss: str = "ce"
    weight: Array | None = None  # Shape (classes,).
    smoothing: float = 0.0

    @property
    def is_default(self) -> bool:
        """Whether this is cross-entropy without class weights or label smoothing."""
        return self.loss == "ce" and self.weight is None and not self.smoothing

    @property
    def title(self) -> str:
        """The display name, such as "cross-entropy with class weights"."""
        name = LOSSES[self.loss]
        if self.is_default:
            return f"plain {name}"
        options = []
        if self.weight is not None:
            options.append("class weights")
        if self.smoothing:
            options.append(f"label smoothing {self.smoothing:g}")
        return f"{name} with {' and '.join(options)}" if options else name


DEFAULT_CRITERION = Criterion()
