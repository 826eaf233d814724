"""The stages of the pipeline."""

from enum import IntEnum


class Stage(IntEnum):
    """A pipeline stage, numbered as in the user interface."""

    TEXT = 1
    TOKENS = 2
    PAIRS = 3
    VECTOR = 4
    LOGITS = 5
    DISTRIBUTION = 6
    LOSS = 7
    GRADIENT = 8
    PARAMETERS = 9

    @property
    def title(self) -> str:
        """The display name."""
        return self.name.title()

    @property
    def flow_order(self) -> float:
        """The sort key in data-flow order, in which PARAMETERS lies between PAIRS and VECTOR."""
        return Stage.PAIRS + 0.5 if self is Stage.PARAMETERS else self


STAGE_NAMES = {stage.name.lower(): stage for stage in Stage}
