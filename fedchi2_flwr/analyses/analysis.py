"""What every analysis is: its settings, the release that it needs, and what it concludes."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import scipy
from msgspec import structs

from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.results.finding import Marginal, Wording
from fedchi2_flwr.results.kinds import AnalysisResult, Chi2Result
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.settings import Settings
from fedchi2_flwr.study.variables import Variable


class Analysis(Settings, frozen=True, tag=True):
    """One kind of test: what it asks of the sites, and what it infers from their total.

    Its fields are its settings, and the first line of its docstring is its command's help. A
    subclass supplies `release`, which runs before the first round, and `conclude`, which runs after
    the last. It sees nothing of the rounds between them.

    Attributes
    ----------
    name, wording
        What a result calls the analysis: in its field `analysis`, and in words for a reader.
    asked_as
        The value of the setting `analysis` that asks for it, which its whole family shares.
    command
        The command that runs the family. Only the family's plain member has one.
    switch
        For any other member, the setting that chooses it.
    relates_columns
        Whether it tests columns against each other. It then refuses a study file's switch that it
        does not take, such as `strata`, since ignoring that would answer another question. An
        analysis of one column sets it to False, so that it can share a study file with such tests.
    takes_epsilon, takes_min_cell
        Whether `release` heeds that protection. If not, a study that asks for it is refused.
    usual_min_cell
        The `min_cell` of a study that sets none.
    repeatable
        The options that its command takes several times, although other commands take them once.
    """

    name: ClassVar[str]
    wording: ClassVar[Wording]
    asked_as: ClassVar[str]
    command: ClassVar[str]
    switch: ClassVar[str | None] = None
    relates_columns: ClassVar[bool] = True
    takes_epsilon: ClassVar[bool] = False
    takes_min_cell: ClassVar[bool] = False
    usual_min_cell: ClassVar[int] = 0
    repeatable: ClassVar[tuple[str, ...]] = ()

    def release(self, builder: PlanBuilder) -> Release:
        """Name the tables to count, and say what is to be released from them."""
        raise NotImplementedError

    def releases(self, builder: PlanBuilder) -> tuple[Release, ...]:
        """Override this in place of `release` if the answer has several parts.

        `conclude` gets the first as its run, and the others as that run's `further`.
        """
        return (self.release(builder),)

    def check_levels(self, variables: Sequence[Variable]) -> None:
        """Refuse unsuitable levels, before any count is asked for.

        `variables` are only those whose levels were found in the data, and not declared.
        """

    def check_tables(self, question: Question, tables: tuple[Table, ...]) -> None:
        """Refuse settings that do not fit the levels, before any count is asked for.

        It is called when the plan is made, and again once all levels are known. The first time, a
        variable whose levels are still to be discovered has none.
        """

    def conclude(self, run: FinishedRun) -> AnalysisResult:
        """Infer from what was opened. The runner then adds what holds for the whole run."""
        raise NotImplementedError

    def asymptotic_result(
        self, run: FinishedRun, statistic: float, dof: int, n: int, unreliable: Notice | None
    ) -> Chi2Result:
        """Refer a statistic on `n` records to χ², for a test whose p-value cannot be simulated.

        `unreliable` is the warning to give if the counts are too small for that, or else None.
        The result's marginals only name the columns, which is what its heading is made from.
        """
        if unreliable:
            run.warn(unreliable)
        pvalue = float(scipy.special.chdtrc(dof, statistic))
        names = [run.question.variables[axis].name for axis in run.tables[0][-2:]]
        return Chi2Result(
            analysis=self.name,
            method=run.opened.release.method,
            statistic=statistic,
            pvalue=pvalue,
            dof=dof,
            n=n,
            reliable=unreliable is None,
            pvalue_method="asymptotic",
            pvalue_asymptotic=pvalue,
            tested=statistic,
            reference_dof=dof,
            marginals=tuple(Marginal(name=name, levels=(), totals=()) for name in names),
        )

    @property
    def suits_a_ledger(self) -> bool:
        """Whether a ledger can take its result. False need not mean that the test is invalid.

        A ledger stores only a `Chi2Result` or a `BatchResult`. It also needs valid p-values that
        stand for different hypotheses. If this is False, a `ledger` given as a keyword or an option
        is refused, and one in a study file passes over the analysis.
        """
        return True

    @property
    def scipy_correction(self) -> bool | None:
        """With which `correction` SciPy's chi2_contingency gives the same test, if it does."""
        return None

    def with_default_columns(self, available: Callable[[str | None], tuple[str, ...]]) -> Self:
        """For local data, fill in the columns if none were named.

        `available(label)` gives all columns that can be tested, other than `label`.
        """
        return self

    def with_known_text(self, holds_text: Callable[[str], bool]) -> Self:
        """For local data, settle whether a column that could be either has numbers or labels.

        `holds_text(name)` says whether an undeclared column has labels, and no number at any site.
        """
        return self

    def with_default_pair(self, x: str, y: str) -> Self:
        """For the demo, fill in two columns if the analysis takes a pair and has none."""
        settings = structs.asdict(self)
        if all(name in settings and settings[name] is None for name in ("x", "y")):
            return structs.replace(self, x=x, y=y)
        return self
