"""Embedding lookups."""

import numpy as np

from losspath.autograd.category import Morphism
from losspath.autograd.objects import TokenId, Vector, validate_token_ids
from losspath.autograd.op import Gradients, Index, Op
from losspath.autograd.parameters import Parameters
from losspath.utils.arrays import Array, make_read_only

_MAX_ONE_HOT_ROWS = 128


class Gather(Op):
    """Gather rows of an embedding table by id."""

    def forward(self, ids: Array, table: Array) -> Array:
        """Return the rows (tokens, dim) of `table` (rows, dim) at `ids` (tokens,)."""
        try:
            return np.asarray(table[ids])
        except IndexError:
            validate_token_ids(ids, len(table), "Token")
            raise

    def backward(self, gradient: Array, output: Array, ids: Array, table: Array) -> Gradients:
        """Return None for `ids`, and the gradient function for `table`."""

        def compute_grad_table() -> Array:
            if len(table) <= _MAX_ONE_HOT_ROWS < len(ids):
                # For a small table, a one-hot matrix product is faster than a scatter-add.
                one_hot = (np.arange(len(table))[:, None] == ids).astype(gradient.dtype)
                return np.asarray(one_hot @ gradient)
            grad_table = np.zeros(table.shape, gradient.dtype)
            if (ids[1:] > ids[:-1]).all():
                grad_table[ids] = gradient
            else:
                np.add.at(grad_table, ids, gradient)  # Duplicate ids accumulate their gradients.
            return grad_table

        return None, compute_grad_table

    def compute_reference_element(self, index: Index, ids: Array, table: Array) -> float:
        """Return the table element for `index` = (position, feature)."""
        return float(table.item(int(ids[index[0]]), index[1]))

    def make_test_inputs(self, ids: Array, table: Array) -> tuple[Array, ...]:
        """Return the last 3 ids plus a duplicate, remapped to a table of only their rows."""
        unique_ids, remapped_ids = np.unique(ids[-3:], return_inverse=True)
        return np.append(remapped_ids, remapped_ids[0]), table[unique_ids, :8]


class Embedding(Morphism[TokenId, Vector], label="embed"):
    """Map token ids to their rows of `parameters.embedding`."""

    def __init__(self, parameters: Parameters) -> None:
        self.table = parameters.embedding

    def apply(self, value: TokenId) -> Vector:
        """Return the embedding (dim,) of one id, or (batch, dim) for a batch of ids."""
        return Vector(make_read_only(Gather().forward(value.values, self.table)))


class GatherContexts(Op):
    """Gather and concatenate the embeddings of the tokens in each context window."""

    def forward(self, contexts: Array, table: Array) -> Array:
        """Return (examples, context_length · dim) for `contexts` (examples, context_length)."""
        return Gather().forward(contexts.ravel(), table).reshape(len(contexts), -1)

    def backward(self, gradient: Array, output: Array, contexts: Array, table: Array) -> Gradients:
        """Return None for `contexts`, and the gradient function for `table`."""
        token_gradients = gradient.reshape(contexts.size, -1)
        return Gather().backward(token_gradients, output, contexts.ravel(), table)

    def compute_reference_element(self, index: Index, contexts: Array, table: Array) -> float:
        """Return the table element for `index` = (example, column)."""
        position, feature = divmod(index[1], table.shape[1])
        return float(table.item(int(contexts[index[0], position]), feature))

    def make_test_inputs(self, contexts: Array, table: Array) -> tuple[Array, ...]:
        """Return two contexts with duplicate ids, and a table of 2 rows and at most 4 columns."""
        return np.array([[0, 1], [1, 1]]), np.resize(table[:2, :4], (2, min(4, table.shape[1])))
