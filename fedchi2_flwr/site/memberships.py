"""Which sets of sites may follow one another in a site's sums.

The difference of two sums is the sum of the sites that are in only one of them. Those sites are
*exposed*. Take a gap of 3, and an earlier sum over ABC:

=======  ==========  =================================================================
Now      Difference  Verdict
=======  ==========  =================================================================
ABC      none        Allowed. All 3 must stay, since AB would show C.
ABCD     D           Refused, unless D has accepted its exposure.
ABCDEFG  DEFG        Allowed. 6 must stay, so that a difference of at least 3 remains.
=======  ==========  =================================================================

Three sums can be combined too. After ABC and DEF, the sum over ABCDEFG differs from each by four
sites, yet less both it is G alone. So every set of sites that were always present or absent
together must be as large as the gap, and then nobody may leave.

A site accepts its exposure for the sums that were made until then, and for no later one. Those sums
are then compared as if the site had been in them exactly if it is in the present one. Only a
federation can verify an acceptance; see `federation.exposure`.

On stock Flower, each node's operator can accept one change of sites in the exposed sites' place.
All earlier sums are then taken to have had the new sites, until the node answers with any others.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.site.judging import too_close
from fedchi2_flwr.site.policy import refusal

_ON_STOCK_FLOWER = (
    "Its operator can accept this one change, with `fedchi2 site accept --node-config`, or for "
    "good set min-difference = 0"
)


class SumOfSites(NamedTuple):
    """The sites in a sum, and the id that this site had in it."""

    node: int
    sites: frozenset[int]


class ExposureError(SiteError):
    """A sum would expose sites that have not accepted it. The way out depends on the protocol."""

    def __init__(self, gap: int, advice: str = _ON_STOCK_FLOWER) -> None:
        rule = (
            f"refuses a set of sites that {too_close(gap)} an earlier study's, since the "
            f"difference of the two would show too much. {advice}"
        )
        super().__init__(refusal(rule).reason)


class Memberships:
    """Earlier sums, as they bear on a sum over the sites `now`, in which this site is `me`.

    `earlier` has, for each sum, the sites that have accepted their exposure by it.
    """

    def __init__(
        self, earlier: Mapping[SumOfSites, frozenset[int]], now: Collection[int], me: int
    ) -> None:
        self._earlier = earlier
        self._now = frozenset(now)
        self._me = me

    @property
    def exposed(self) -> frozenset[int]:
        """The sites that are in only one of the present sum and an earlier one."""
        return frozenset().union(*(self._now ^ then.sites for then in self._earlier))

    @property
    def exposed_unwillingly(self) -> frozenset[int]:
        """Those of them that have not accepted it."""
        return frozenset().union(*(self._now ^ then.sites for then in self._as_accepted()))

    @property
    def isolated_with_me(self) -> frozenset[int]:
        """The sites whose sum, with this site's, follows from several sums but is none of them.

        After ABC and ABCD, the sum over BCD gives that of B and C. It is empty if there is no such
        sum over the sites that have always been with this one.
        """
        sums = list({then.sites for then in self._earlier} | {self._now})
        together = frozenset.intersection(*sums)
        if together in sums:
            return frozenset()
        sites = list(frozenset().union(*sums))
        present = np.array([[site in members for members in sums] for site in sites], float)
        wanted = np.array([site in together for site in sites], float)
        factors, *_ = np.linalg.lstsq(present, wanted, rcond=None)
        return together if np.allclose(present @ factors, wanted) else frozenset()

    def fewest_safe(self, gap: int) -> int:
        """Refuse sites that differ too little from an earlier sum's, and say how many must stay."""
        # An acceptance must not shrink a difference that is large enough as it is.
        for sums in (set(self._earlier), self._as_accepted()):
            may_leave = self._may_leave(sums, gap)
            if may_leave is not None:
                return len(self._now) - may_leave
        raise ExposureError(gap)

    def _as_accepted(self) -> set[SumOfSites]:
        return {
            then._replace(sites=(then.sites - accepting) | (self._now & accepting))
            for then, accepting in self._earlier.items()
        }

    def _may_leave(self, sums: Collection[SumOfSites], gap: int) -> int | None:
        """Return how many sites may still drop out, or None if the sum is unsafe as it is."""
        now = self._now
        earlier = {then.sites for then in sums if then.node == self._me}
        differences = {len(now ^ then) for then in earlier}
        # Node ids can change when nodes restart. Then only the number of sites can be compared.
        for other in sums:
            if other.node != self._me:
                differences.add(abs(len(now) - len(other.sites)))

        may_leave = len(now)
        all_sums = earlier | {now}
        if len(all_sums) > 2:
            differences |= _sizes_of_inseparable_sets(all_sums)
            may_leave = 0
        for difference in differences:
            if 0 < difference < gap:
                return None
            may_leave = min(may_leave, max(difference - gap, 0))
        return may_leave


def _sizes_of_inseparable_sets(sums: Collection[frozenset[int]]) -> set[int]:
    """Group the sites by which of the sums they are in, and return the sizes of the groups."""
    memberships: Counter[tuple[bool, ...]] = Counter()
    for site in frozenset().union(*sums):
        memberships[tuple(site in sites for sites in sums)] += 1
    return set(memberships.values())
