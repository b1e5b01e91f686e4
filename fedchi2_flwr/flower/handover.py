"""How a client's values reach the mod: in memory, never inside a Flower message.

Only the mod opens a handover. So without it a client cannot answer at all, whatever the server
sends, and no other mod sees unmasked values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from fedchi2_flwr.errors import SiteError

if TYPE_CHECKING:
    from fedchi2_flwr.releases.rounds import Round
    from fedchi2_flwr.secagg.vectors import Vectors
    from fedchi2_flwr.site.gate import Permit
    from fedchi2_flwr.site.participant import SumTerms


@dataclass
class Handover:
    """Where the app finds what it is asked, and leaves its answer.

    Attributes
    ----------
    permit
        The gate's leave to count this round.
    terms
        What training needs to know of the sum.
    vectors
        The answer, still unmasked.
    """

    permit: "Permit"
    terms: "SumTerms"
    vectors: "Vectors | None" = None

    @property
    def round(self) -> "Round":
        """What the site's policy has allowed."""
        return self.permit.round


_HANDOVER: ContextVar[Handover] = ContextVar("fedchi2_slot")


@contextmanager
def opened(permit: "Permit", terms: "SumTerms") -> Iterator[Handover]:
    """Open a handover for as long as the app runs."""
    handover = Handover(permit, terms)
    token = _HANDOVER.set(handover)
    try:
        yield handover
    finally:
        _HANDOVER.reset(token)


def current() -> Handover:
    """Return the open handover, or refuse if the app was called without the mod."""
    try:
        return _HANDOVER.get()
    except LookupError:
        raise SiteError("refusing to answer outside a secure sum: add secure_sum_mod") from None


def contribute(values: ArrayLike) -> None:
    """Add this client's whole numbers to the secure sum that `SecureSumWorkflow.sum` asked for.

    Call it in a handler that has `secure_sum_mod`. The handler's own reply is discarded.

    Parameters
    ----------
    values : array_like of int
        As many as the sum's `length`, each within its `bound`.

    Raises
    ------
    SiteError
        Outside a secure sum, so that nothing is sent; or if the values do not fit the sum. It is a
        subclass of `InputError`.

    Examples
    --------
    `SecureSumWorkflow` has a whole example.

    >>> contribute([1, 2])
    Traceback (most recent call last):
    fedchi2_flwr.errors.SiteError: refusing to answer outside a secure sum: add secure_sum_mod
    """
    # An app imports this function for all its messages, and calls it only inside a sum.
    from fedchi2_flwr.releases.catalog import CustomSum
    from fedchi2_flwr.secagg.fixedpoint import encode_integers
    from fedchi2_flwr.secagg.vectors import Vectors

    handover = current()
    release = handover.round.releases[0]
    if not isinstance(release, CustomSum):
        raise SiteError("this handler answers only custom sums")
    integers = encode_integers(values, release.length, release.bound)
    handover.vectors = handover.round.upload_without_fault(Vectors.of(integers))
