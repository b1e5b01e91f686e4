"""Sampling in fixed groups, so that no combination of sums singles out a client."""

import random
from collections.abc import Collection

from fedchi2_flwr.errors import DropoutError


class Cohorts:
    """A node joins a cohort once, and is from then on in a sum only together with all of it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._cohorts: list[list[int]] = []

    def sample(self, available: Collection[int], count: int) -> list[int]:
        """Return whole cohorts with at least `count` nodes, or else all that are complete."""
        known = {node for cohort in self._cohorts for node in cohort}
        new = random.sample(unknown := sorted(set(available) - known), len(unknown))
        groups = len(new) // self._size
        self._cohorts += [new[start::groups] for start in range(groups)]
        ready = list(filter(set(available).issuperset, self._cohorts))
        if not ready:
            raise DropoutError(f"no whole cohort of {self._size} clients is connected")
        chosen: list[int] = []
        for cohort in random.sample(ready, len(ready)):
            chosen += cohort if len(chosen) < count else []
        return chosen
