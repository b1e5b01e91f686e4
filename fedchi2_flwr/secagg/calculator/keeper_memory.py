"""What a keeper remembers of a calculation. A client's state has it, so it imports little."""

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.wire.codec import Ids, Opaque


class Workings(Opaque, frozen=True):
    """All that a keeper carries from one exchange of a calculation to the next.

    Attributes
    ----------
    trio
        The ids of a, b and c.
    stages_done, exchange
        How many stages it has finished, and how many exchanges of the next.
    openings
        What it knows to have been opened. Only c knows the latest before the next stage begins.
    registers
        Its halves of the totals, and of what earlier stages kept.
    halves
        Its halves of the present stage's arrays that are still needed, by their number.
    masked
        The masked factors that it sent in the last exchange.
    """

    trio: Ids
    stages_done: int = 0
    exchange: int = 0
    openings: tuple[bytes, ...] = ()
    registers: dict[str, bytes] = {}
    halves: dict[int, bytes] = {}
    masked: tuple[bytes, ...] = ()

    def check_openings(self, openings: tuple[bytes, ...]) -> None:
        """Refuse an account of what was opened that is not the keeper's own."""
        is_complete = not self.exchange and len(openings) == self.stages_done
        if not is_complete or openings[: len(self.openings)] != self.openings:
            raise MessageError("the server altered what the keepers opened")
