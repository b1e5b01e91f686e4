"""Tables and their marginals as one flat vector, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block


def marginals_size(blocks: Sequence[Block]) -> int:
    return sum(block.layers * (block.rows + block.columns) for block in blocks)


def flat_marginals(stacks: Sequence[Counts]) -> Counts:
    """Return, layer after layer, the row totals and then the column totals."""
    return np.concatenate([np.hstack([s.sum(axis=2), s.sum(axis=1)]).ravel() for s in stacks])


def split_marginals(blocks: Sequence[Block], flat: Counts) -> list[tuple[Counts, Counts]]:
    """Return each block's row totals and column totals, one line per layer."""
    if len(flat) != marginals_size(blocks) or flat.min() < 0:
        raise MessageError("the marginals do not fit the question")
    split, start = [], 0
    for block in blocks:
        end = start + block.layers * (block.rows + block.columns)
        both = flat[start:end].reshape(block.layers, -1)
        rows, columns = both[:, : block.rows], both[:, block.rows :]
        if (rows.sum(axis=1) != columns.sum(axis=1)).any():
            raise MessageError("the row totals and the column totals disagree")
        split.append((rows, columns))
        start = end
    return split


def layer_marginals(blocks: Sequence[Block], flat: Counts) -> list[tuple[Counts, Counts]]:
    split = split_marginals(blocks, flat)
    return [pair for rows, columns in split for pair in zip(rows, columns, strict=True)]


def split_layers(blocks: Sequence[Block], cells: NDArray[Any]) -> list[NDArray[Any]]:
    parts = np.split(cells, np.cumsum([block.cells for block in blocks])[:-1])
    return [t for block, part in zip(blocks, parts, strict=True) for t in part.reshape(block)]
