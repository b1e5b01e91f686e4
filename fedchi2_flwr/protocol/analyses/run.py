"""What an analysis keeps while it runs: its settings, and the notes for its result."""

import secrets
from collections.abc import Generator
from typing import Any, TypeVar

import numpy as np

from fedchi2_flwr.protocol.rounds.base import Request, Total
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.secagg.graph import Quorum

T = TypeVar("T")
Steps = Generator[Request, Total, T]


class Run:
    def __init__(self, study: Study, quorum: Quorum) -> None:
        self.study, self.quorum = study, quorum
        # The seed fixes public choices and simulations. No key or mask depends on it.
        self.seed = secrets.randbits(62) if study.seed is None else study.seed
        self.rng = np.random.default_rng(self.seed)
        self.totals: list[Total] = []
        self.discovered = False
        self._warnings: list[str] = []
        self._exposures: list[str] = []
        self._server: list[str] = []
        self._clients: list[str] = []

    def ask(self, request: Request) -> Steps[Total]:
        request.checked_layout()
        total = yield request
        self.totals.append(total)
        self._server += request.reveals
        return total

    def warn(self, warning: str) -> None:
        self._warnings.append(warning)

    def warn_of_exposure(self, warning: str) -> None:
        """Add a warning that also belongs in the disclosure."""
        self._warnings.append(warning)
        self._exposures.append(warning)

    def clients_learned(self, *facts: str) -> None:
        self._clients += facts

    def notes(self) -> dict[str, Any]:
        """Return the fields that every result has."""
        started, finished = self.quorum.started, self.totals[-1].clients
        warnings = list(self._warnings)
        if finished < started:
            warnings.append(
                f"{started - finished:,} of {started:,} clients dropped out, and the result does "
                "not cover their records. Running the study again with them would let the server "
                "compare the two runs."
            )
        return {
            "analysis": "stratified" if self.study.stratify_by_site else self.study.analysis,
            "warnings": tuple(warnings),
            "disclosure": "\n".join([*self._disclosure(), *self._exposures]),
            "epsilon": self.study.epsilon,
            "delta": self.study.epsilon and self.study.delta,
            "clients_started": started,
            "clients_finished": finished,
        }

    def _disclosure(self) -> list[str]:
        lines = [
            f"The server learned {_joined(self._server)}. It also knows which clients took part. "
            "It received each client's values only under masks."
        ]
        if self.study.epsilon:
            lines.append(
                f"All of that is (ε = {self.study.epsilon:g}, δ = {self.study.delta:g})-"
                "differentially private for adding or removing one record. Repeating the study "
                "spends the budget again."
            )
        if keepers := self.totals[-1].keepers:
            lines.append(
                f"The {keepers} keepers learned the totals that the server saw, but not the "
                "statistic. The server with any one keeper learns nothing more. Two keepers "
                "together could learn the pooled counts, and never one client's part."
            )
        facts = ["what was asked", "how many clients took part", *self._clients]
        return [
            *lines,
            f"{'The other clients' if keepers else 'The clients'} learned {_joined(facts)}.",
        ]


def _joined(facts: list[str]) -> str:
    return " and ".join(facts) if len(facts) < 3 else f"{', '.join(facts[:-1])}, and {facts[-1]}"
