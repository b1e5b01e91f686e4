"""A round is one secure sum. Its request says what a client adds and what may be opened."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from fedchi2_flwr.errors import InputError, MessageError, SiteError
from fedchi2_flwr.limits import MAX_MESSAGE_BYTES
from fedchi2_flwr.protocol.noise import Privacy
from fedchi2_flwr.protocol.question import Question, Source
from fedchi2_flwr.secagg.sealing import Form
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts

MARGINALS = "the pooled marginals"


class Request(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    # False for a round that only prepares a later one.
    final: ClassVar[bool] = True
    # False if the app's own handler answers, and not `FedChi2Client.fit`.
    is_fit_round: ClassVar[bool] = True

    question: Question = Question()

    @property
    def method(self) -> str:
        """The name under which a site's policy allows this round."""
        raise NotImplementedError

    @property
    def reveals(self) -> tuple[str, ...]:
        """What the server learns from this round, in plain words."""
        raise NotImplementedError

    @property
    def budget(self) -> Privacy | None:
        """The privacy budget that covers all that the round reveals, if there is one."""
        return None

    def layout(self) -> Layout:
        raise NotImplementedError

    def contribute(self, source: Source) -> Vectors:
        raise NotImplementedError

    def form(self, plain: Counts) -> Form:
        """Derive what the keepers open from the opened part of the sum."""
        raise MessageError("this round has nothing sealed")

    def checked_layout(self) -> Layout:
        layout = self.layout()
        if layout.bytes > MAX_MESSAGE_BYTES:
            raise InputError(
                f"each client would upload {layout.bytes / 2**20:,.0f} MiB, and the limit is "
                f"{MAX_MESSAGE_BYTES // 2**20} MiB; use method 'sketch', or fewer columns or levels"
            )
        return layout


@dataclass(frozen=True, eq=False)
class Total:
    """What a round opened, and over how many clients."""

    plain: Counts = field(repr=False)
    sealed: Words = field(repr=False)  # z, which is uniformly random
    squares: NDArray[Any] = field(repr=False)  # Python integers; empty if nothing was sealed
    clients: int
    keepers: int


class CustomSum(Request, frozen=True):
    """Another app's own sum of whole numbers."""

    is_fit_round: ClassVar[bool] = False

    length: Annotated[int, Meta(ge=1)]
    bound: Annotated[int, Meta(ge=1)]

    @property
    def method(self) -> str:
        return "sum"

    @property
    def reveals(self) -> tuple[str, ...]:
        return (f"the sums of {self.length} numbers",)

    def layout(self) -> Layout:
        return Layout(self.length)

    def contribute(self, source: Source) -> Vectors:
        raise SiteError("a χ² client does not answer custom sums")


def marginals_size(question: Question) -> int:
    return sum(block.count * (block.rows + block.columns) for block in question.blocks)


def flat_marginals(stacks: list[Counts]) -> Counts:
    """Return, table after table, the row totals and then the column totals."""
    return np.concatenate([np.hstack([s.sum(axis=2), s.sum(axis=1)]).ravel() for s in stacks])


def split_marginals(question: Question, flat: Counts) -> list[tuple[Counts, Counts]]:
    """Return each block's row totals and column totals, one line per table."""
    if len(flat) != marginals_size(question) or flat.min() < 0:
        raise MessageError("the marginals do not fit the question")
    blocks, start = [], 0
    for block in question.blocks:
        end = start + block.count * (block.rows + block.columns)
        rows, columns = np.hsplit(flat[start:end].reshape(block.count, -1), [block.rows])
        if (rows.sum(axis=1) != columns.sum(axis=1)).any():
            raise MessageError("the row totals and the column totals disagree")
        blocks.append((rows, columns))
        start = end
    return blocks


def each_table(blocks: list[tuple[Counts, Counts]]) -> list[tuple[Counts, Counts]]:
    return [pair for rows, columns in blocks for pair in zip(rows, columns, strict=True)]


def split_tables(question: Question, cells: NDArray[Any]) -> list[NDArray[Any]]:
    blocks = question.blocks
    parts = np.split(cells, np.cumsum([block.cells for block in blocks])[:-1])
    return [t for block, part in zip(blocks, parts, strict=True) for t in part.reshape(block.shape)]
