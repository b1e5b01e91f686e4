"""Records with a time, an event and a group, and the program for their curves without a study."""

import numpy as np
import pandas as pd

from fedchi2_flwr.releases.scope import Scope
from fedchi2_flwr.releases.summands.ordered.curves_program import CurvesProgram
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowUp
from fedchi2_flwr.secagg.calculator.plain_run import run_in_clear
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.study.question import CompleteRecords, Question
from fedchi2_flwr.study.variables import Variable


def records(time, event=1, group=0, site=0, weight=1):
    columns = {"time": time, "event": event, "group": group, "site": site, "weight": weight}
    return pd.DataFrame({name: np.resize(own, len(time)) for name, own in columns.items()})


def followed(rng, n, groups=2, sites=3, scale=20, effect=0.3, censoring=0.5):
    """Draw whole times from 0 on. The hazard rises with the group."""
    group = rng.integers(groups, size=n)
    until_event = rng.exponential(scale * np.exp(-effect * group))
    until_lost = rng.exponential(scale / censoring, n) if censoring else np.inf
    time = np.floor(np.minimum(until_event, until_lost))
    return records(
        time, (until_event <= until_lost).astype(int), group, rng.integers(sites, size=n)
    )


class FollowedSite:
    """A site whose columns hold the time, and the positions of the event's and group's levels."""

    def __init__(self, frame):
        columns = frame[["time", "event", "group"]].to_numpy(float).T
        weights = frame.weight.to_numpy()
        self._records = CompleteRecords(dict(enumerate(columns)), weights, 0, weights > 0)

    def complete(self, places):
        return self._records


def curves_program(frame, times=(), min_cell=0, by_site=False, resolution=1e-7):
    """Return what starts the program, and its sites."""
    groups = [str(level) for level in range(frame.group.max() + 1)]
    variables = (
        Variable("time", numeric=True),
        Variable("event").with_levels(["0", "1"]),
        Variable("group").with_levels(groups),
    )
    follow_up = FollowUp(time=0, status=1, group=2, times=tuple(map(float, times)), by_site=by_site)
    summand = CurvesProgram(
        follow_up.tables, follow_up=follow_up, min_cell=min_cell, resolution=resolution
    )
    # One site has no records.
    sites = [FollowedSite(own) for own in (frame[:0], *dict(list(frame.groupby("site"))).values())]
    count = max(len(sites), 3)
    question = Question(variables=variables)
    scope = Scope(question, follow_up.tables, Quorum(count, count, 1), count, np.zeros(0))
    return lambda: summand.program(scope), sites


def curves_in_clear(frame, on_floats=False, **settings):
    return run_in_clear(*curves_program(frame, **settings), on_floats)[0]
