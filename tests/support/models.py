"""Records to fit models to, and a study run on plain numbers, where masks would only cost time."""

import numpy as np
import pandas as pd

from fedchi2_flwr.engine.plain import plain_total
from fedchi2_flwr.engine.runner import Runner
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.secagg.calculator.plain_run import PlainCalculator
from fedchi2_flwr.study.question import CompleteRecords
from fedchi2_flwr.study.raw_settings import RawSettings


def patients(n=400, seed=0):
    """Return records with a yes-or-no `died`, a numeric `stay`, and four other columns."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 10, n).round(1),
            "lab": rng.normal(size=n).round(3),
            "sex": rng.integers(2, size=n),
            "ward": rng.integers(3, size=n),
        }
    )
    risk = 0.05 * (frame.age - 60) + 0.7 * frame.sex - 0.4
    died = rng.random(n) < 1 / (1 + np.exp(-risk))
    return frame.assign(died=died.astype(int), stay=(5 + risk + rng.normal(size=n)).round(2))


def dealt(frame, sites=4):
    return [frame[site::sites] for site in range(sites)]


class NumericSite:
    """A site whose columns hold numbers, or the positions of their levels."""

    def __init__(self, frame, weights=1):
        self._frame = frame
        self._weights = np.broadcast_to(weights, len(frame)).astype(np.int64)

    def for_one_round(self):
        return self

    def report_issues(self, question, coded, min_cell, ranked):
        return None

    def complete(self, question, places):
        names = {place: question.variables[place].name for place in places}
        values = {place: self._frame[name].to_numpy(float) for place, name in names.items()}
        return CompleteRecords(values, self._weights, 0, np.ones(len(self._frame), bool))


def fitted_in_clear(frames, on_floats=True, **settings):
    """Run a model's program on plain numbers. Its levels must be declared as 0, 1, 2 and so on."""
    study = study_from(RawSettings(None, {"analysis": "regression", "checks": False, **settings}))
    calculator = PlainCalculator(on_floats)
    sources = list(map(NumericSite, frames))
    runner = Runner(study, study.common.participation.quorum(len(frames)))
    return runner.run(lambda current: plain_total(current, sources, calculator))
