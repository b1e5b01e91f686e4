"""Online control of the false discovery rate, with a budget that outlives the process."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.journal import Journal
from fedchi2_flwr.notices import Template
from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.results.types import BatchResult, Part, Table1Result
from fedchi2_flwr.stats.fdr import SaffronRule, SaffronStep

_KEPT_OUT = Template("not-in-ledger", "The p-value is unreliable, so it stays out of the ledger.")
_REPEATS = Template(
    "ledger-repeat",
    "{count:,} test(s) are in the ledger already. They keep their first decision, and neither "
    "spend nor earn anything.",
)
NOT_RECORDED = Template(
    "ledger-failed", "The ledger has no decision on this result, or not on all of it: {problem}."
)
# Noise can part two runs of one test by this much.
_SAME_STATISTIC = 5e-3
_FLOOR = Template(
    "floor-above-level", "The simulation's floor is above the level; raise `simulations` next time."
)


class Saffron:
    """Decide on a stream of p-values, one at a time, and keep the FDR at or under `alpha`.

    The guarantee needs valid p-values, with those of true null hypotheses independent of the rest.

    Parameters
    ----------
    alpha
        The false discovery rate to keep.
    w0
        The initial wealth, as in R's onlineFDR. The default is alpha / 2.
    lambda_
        P-values above it cost wealth.
    ledger
        A file that records every decision before it is returned. Runs and processes that name the
        same file share one budget.

    Examples
    --------
    >>> step = Saffron(alpha=0.05, w0=0.025, lambda_=0.5).test(0.001)
    >>> round(step.level, 6), step.rejected
    (0.005469, True)
    """

    def __init__(
        self,
        alpha: float = 0.05,
        w0: float | None = None,
        lambda_: float = 0.5,
        ledger: str | os.PathLike[str] | None = None,
    ) -> None:
        self._parameters = {
            "alpha": alpha,
            "w0": alpha / 2 if w0 is None else w0,
            "lambda_": lambda_,
        }
        self._rule = SaffronRule(**self._parameters)
        self._journal = None if ledger is None else Journal(Path(ledger))
        self._bytes_seen = 0
        self._decided: dict[str, list[tuple[float, SaffronStep]]] = {}
        if ledger is not None and not Path(os.path.realpath(ledger)).parent.is_dir():
            raise InputError(f"cannot use the ledger {ledger}: its folder does not exist")
        with self._in_step_with_ledger():
            pass

    def test(self, pvalue: float, name: str = "") -> SaffronStep:
        """Decide on the next p-value. `name` goes into the ledger."""
        with self._in_step_with_ledger():
            return self._enter(pvalue, name)

    def _once(
        self, pvalue: float, name: str, identity: str, statistic: float
    ) -> tuple[SaffronStep, bool]:
        """Return the decision, and whether it is that of an earlier run of the same test."""
        with self._in_step_with_ledger():
            for earlier, step in self._decided.get(identity, ()):
                if math.isclose(
                    earlier, statistic, rel_tol=_SAME_STATISTIC, abs_tol=_SAME_STATISTIC
                ):
                    return step, True
            step = self._enter(pvalue, name, test=identity, statistic=statistic)
            self._decided.setdefault(identity, []).append((statistic, step))
        return step, False

    def _enter(self, pvalue: float, name: str, **more: object) -> SaffronStep:
        step = self._rule.decide(pvalue)
        if self._journal:
            self._journal.append(**self._parameters, name=name, **asdict(step), **more)
            self._bytes_seen = self._journal.path.stat().st_size
        self._rule.record(step)
        return step

    @contextmanager
    def _in_step_with_ledger(self) -> Iterator[None]:
        if self._journal is None:
            yield
            return
        path = self._journal.path
        try:
            with self._journal.lock:
                if (size := path.stat().st_size if path.exists() else 0) != self._bytes_seen:
                    self._replay(self._journal)
                    self._bytes_seen = size
                yield
        except OSError as error:
            raise InputError(f"cannot use the ledger {path}: {error}") from None

    def _replay(self, journal: Journal) -> None:
        rule, self._decided = SaffronRule(**self._parameters), {}
        for entry in journal.entries():
            try:
                step = msgspec.convert(entry, SaffronStep)
            except msgspec.ValidationError:
                raise InputError(f"{journal.path} is not a SAFFRON ledger") from None
            theirs = {name: entry.get(name) for name in self._parameters}
            if theirs != self._parameters:
                raise InputError(f"{journal.path} was started with {theirs}, which cannot change")
            if step.number != rule.tests + 1:
                raise InputError(f"{journal.path} lacks or repeats test {rule.tests + 1}")
            rule.record(step)
            if isinstance(statistic := entry.get("statistic"), float):
                self._decided.setdefault(str(entry.get("test")), []).append((statistic, step))
        if rule.tests < self._rule.tests:
            raise InputError(f"{journal.path} has lost entries")
        self._rule = rule


def entered(result: Part, stream: Saffron) -> Part:
    """Put the result's p-values through the stream, and return it with the decisions."""
    if isinstance(result, Table1Result):
        return result
    try:
        steps = [_step(finding, result, stream) for finding in result.findings]
    except InputError as error:
        # The sites have answered, so the result must not be lost.
        if isinstance(result, BatchResult):
            undecided = (replace(t, pvalue_adjusted=None, rejected=False) for t in result.tests)
            result = replace(result, tests=tuple(undecided), adjust="saffron")
        return result.with_notices([NOT_RECORDED(problem=str(error))])
    notices = [_REPEATS(count=count)] if (count := sum(again for _, again in steps)) else []
    if isinstance(result, BatchResult):
        tests = [
            replace(test, pvalue_adjusted=None, rejected=bool(step and step.rejected))
            for test, (step, _) in zip(result.tests, steps, strict=True)
        ]
        return replace(result, tests=tuple(tests), adjust="saffron").with_notices(notices)
    if (step := steps[0][0]) is None:
        return result.with_notices([_KEPT_OUT()])
    notices += [_FLOOR()] * bool(result.simulation and result.simulation.floor > step.level)
    return replace(result, online=step).with_notices(notices)


def _step(test: Finding, result: Part, stream: Saffron) -> tuple[SaffronStep | None, bool]:
    if math.isnan(test.pvalue):
        # Its own counts decided that it is withheld, so it costs as much as any other failure.
        return stream.test(1.0, test.name), False
    # A p-value that cannot be trusted must not earn wealth.
    if not (test.reliable and test.dof):
        return None, False
    sides = sorted((m.name, sorted(map(str, m.totals))) for m in test.marginals)
    is_named = any(name for name, _ in sides)
    facts = (
        result.analysis,
        result.stratified_by,
        result.where,
        is_named or test.name,
        sides,
        test.n,
    )
    # On named columns, another method or correction is still the same hypothesis.
    statistic = 0.0 if is_named and len(sides) == 2 else float(test.statistic)
    identity = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    return stream._once(test.pvalue, test.name, identity, statistic)
