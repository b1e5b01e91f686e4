"""The server's choice of clients for the two heavy duties: keeping a seal, and dealing a key.

Theory of operation
-------------------
A weak device can decline to be a keeper, and the keepers are drawn among the rest, the *willing*.
That has a price. Two keepers together can open a seal, and a client that colludes with the server
never declines. So all C colluders count as being among the W willing, and the chance that k keepers
include two of them is P[Hyp(W, C, k) ≥ 2]. Of 100 clients, let 5 collude:

>>> round(KeeperDraw((1, 2, 3, 4, 5), willing=100).chance_of_two(colluders=5), 3)
0.019
>>> round(KeeperDraw((1, 2, 3, 4, 5), willing=20).chance_of_two(colluders=5), 3)
0.366

Who deals the common key does not matter in that way, since every client learns the key.
"""

import math
import secrets
from collections.abc import Sequence, Set
from dataclasses import dataclass

from fedchi2_flwr.errors import DropoutError, RefusalError
from fedchi2_flwr.secagg.common_key import DEALERS
from fedchi2_flwr.secagg.sealing import MAX_KEEPERS, MIN_KEEPERS
from fedchi2_flwr.text import joined
from fedchi2_flwr.wire.codec import Ids

# A session fails if all its dealers drop out, so it must not hang on one or two.
_FEWEST_WILLING_DEALERS = 3
_HOW_TO_BE_WILLING = "`keeper` in the node config or in with_fedchi2"


class FewWillingError(RefusalError):
    """Too few of the nodes are willing to be keepers."""


class FewWillingLeftError(DropoutError):
    """Too few of the nodes that are still there are willing to be keepers."""


@dataclass(frozen=True)
class KeeperDraw:
    """The keepers of one set of keys, and among whom they were chosen.

    So many clients were there and `willing`. If the analyst named the keepers,
    nothing was left to chance.
    """

    keepers: Ids
    willing: int
    is_named: bool = False

    def chance_of_two(self, colluders: int) -> float:
        """Return the chance that a random draw takes two or more colluders, if all are willing."""
        drawn = len(self.keepers)
        honest = max(self.willing - colluders, 0)
        with_none = math.comb(honest, drawn)
        with_one = colluders * math.comb(honest, drawn - 1)
        return 1 - (with_none + with_one) / math.comb(self.willing, drawn)


def choose_keepers(
    present: Set[int], willing: Set[int], named: Sequence[int], started: int
) -> KeeperDraw:
    """Take the `named` keepers that are present, or else draw up to five of the `willing`.

    `started` is the number of clients that the study began with.
    """
    if named:
        keepers = _named_keepers(present, willing, named)
    else:
        _check_enough_willing(len(present), len(willing), started)
        keepers = draw(sorted(willing), MAX_KEEPERS)
    return KeeperDraw(tuple(sorted(keepers)), len(willing), is_named=bool(named))


def choose_dealers(present: Set[int], willing: Set[int]) -> list[int]:
    """Draw those who deal the common key, which costs a key agreement with every client.

    Clients that decline to be keepers are spared this too, unless too few others are there.
    """
    dealers = draw(sorted(willing), DEALERS)
    if len(dealers) < _FEWEST_WILLING_DEALERS:
        dealers += draw(sorted(present - willing), DEALERS - len(dealers))
    return dealers


def draw(clients: Sequence[int], most: int) -> list[int]:
    """Draw up to `most` of the clients, in an order that nobody can foresee."""
    return secrets.SystemRandom().sample(clients, min(most, len(clients)))


def _named_keepers(present: Set[int], willing: Set[int], named: Sequence[int]) -> list[int]:
    keepers = sorted(present & set(named))
    if declining := [str(keeper) for keeper in keepers if keeper not in willing]:
        raise RefusalError(
            f"`keepers` names node(s) that decline to be a keeper: {joined(declining)}; name "
            f"others, or leave `keepers` unset to draw among the {len(willing):,} willing"
        )
    if len(keepers) < MIN_KEEPERS:
        raise DropoutError(
            f"only {len(keepers)} of the named keepers are there; {MIN_KEEPERS} are needed"
        )
    return keepers


def _check_enough_willing(present: int, willing: int, started: int) -> None:
    if willing >= MIN_KEEPERS:
        return
    need = f"willing to be keepers, and this study needs {MIN_KEEPERS}"
    if present < started:
        # Those who are gone may have been willing, so the same study could work another time.
        raise FewWillingLeftError(
            f"{willing} of the {present:,} nodes that are left are {need}; run it again, or make "
            f"more nodes willing, by {_HOW_TO_BE_WILLING}"
        )
    raise FewWillingError(
        f"{willing} of the {present:,} nodes are {need}; make at least {MIN_KEEPERS - willing} "
        f"more willing, by {_HOW_TO_BE_WILLING}"
    )
