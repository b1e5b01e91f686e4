"""Records with times to an event, and Cox's model of them without the curves beside it."""

from typing import ClassVar

import numpy as np
import pandas as pd

from fedchi2_flwr.analyses import cox
from fedchi2_flwr.analyses.regression import Regression
from fedchi2_flwr.engine.plain import plain_total
from fedchi2_flwr.engine.runner import Runner
from fedchi2_flwr.engine.study import Study, study_from
from fedchi2_flwr.secagg.calculator.plain_run import PlainCalculator
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.models import NumericSite

LEVELS = {"died": [0, 1], "sex": [0, 1], "ward": [0, 1, 2]}


def followed_up(n=300, seed=0, sites=4):
    """Return records whose hazard rises by 0.03 a year of `age`, and by 0.5 with `sex`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "site": rng.integers(sites, size=n),
            "age": rng.normal(60, 10, n).round(1),
            "sex": rng.integers(2, size=n),
            "ward": rng.integers(3, size=n),
        }
    )
    hazard = np.exp(0.03 * (frame.age - 60) + 0.5 * frame.sex + 0.3 * (frame.site % 3))
    death = rng.exponential(500 / hazard)
    end = rng.uniform(0, 1500, n)
    return frame.assign(time=np.minimum(death, end), died=(death <= end).astype(int))


def awkward_follow_up(seed):
    """Draw records and settings, with ties, long tails, tiny sites, and `count` records a row."""
    rng = np.random.default_rng([seed, 1])
    n = int(rng.choice([200, 600]))
    frame = followed_up(n, seed, sites=int(rng.choice([3, 8, n // 8])))
    frame["time"] = [
        frame.time // 300,
        frame.time.round(),
        frame.time**3 * 1e3,
        frame.time * 1e-5,
        frame.time.round() + 20_000,
    ][seed % 5]
    frame["lab"] = (rng.lognormal(size=n) + rng.choice([0, 1e4])) * 10.0 ** rng.integers(-5, 6)
    frame["count"] = rng.choice([1, 1, 2, 7], n) if seed % 3 == 0 else 1
    # One site has a single record, and one has no event.
    frame.loc[0, "site"] = -1
    frame.loc[1:5, ["site", "died"]] = -2, 0
    settings = {"columns": ["ward", "sex", "age", "lab"], "numeric": ["age", "lab"]}
    if seed % 4 == 1:
        settings["interaction"] = ["ward:sex", "sex:age"]
    return frame, settings


class _CoxAlone(Regression, frozen=True):
    name: ClassVar[str] = "survival"

    def release(self, builder):
        return cox.cox_release(
            builder,
            time="time",
            event=self.y,
            outcome=self.outcome,
            columns=self.columns,
            numeric=self.numeric,
            interaction=self.interaction,
            reference=self.reference,
        )

    def conclude(self, run):
        return cox.cox_result(run, self.confidence)


def cox_study(variables=None, min_cell=None, **settings):
    """Return the study of `time` to `died`. Levels must be declared as 0, 1, 2 and so on."""
    common = {"checks": False, "min_cell": min_cell, "variables": LEVELS | (variables or {})}
    usual = study_from(RawSettings(None, {"x": "sex", "y": "died", **common}))
    return Study((_CoxAlone(y="died", **settings),), usual.common)


def cox_in_clear(frame, on_floats=True, rounds=None, **settings):
    """Run the model's program on plain numbers, within each `site`.

    The list `rounds` gets each sum's total.
    """
    study = cox_study(**settings)
    sources = [NumericSite(own, own.get("count", 1)) for _, own in frame.groupby("site")]
    calculator = PlainCalculator(on_floats)

    def total(current):
        opened = plain_total(current, sources, calculator)
        if rounds is not None:
            rounds.append(opened)
        return opened

    return Runner(study, study.common.participation.quorum(len(sources))).run(total)
