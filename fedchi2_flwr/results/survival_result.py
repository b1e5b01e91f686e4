"""Survival: Kaplan–Meier curves, the log-rank test between them, and perhaps Cox's model."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Literal, Self

from typing_extensions import override

from fedchi2_flwr.render.document import Chapter, Fact, Figure, Room, TableRow, TextTable
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.render.survival_plot import survival_plots
from fedchi2_flwr.results import phrases, run_text
from fedchi2_flwr.results.base import ResultPart
from fedchi2_flwr.results.coefficients import Coefficient
from fedchi2_flwr.results.finding import Finding, Marginal, RecordBounds, bounds_left_out
from fedchi2_flwr.results.regression_result import RegressionResult
from fedchi2_flwr.results.survival_curve import SurvivalCurve
from fedchi2_flwr.text import joined, listing

# In a spreadsheet, the values of `part` for the rows of Cox's model.
_LEAST_ROUGH_PVALUE = 0.0001
_HAZARDS_PART = "proportional-hazards"
_MODEL_PARTS = ("cox", _HAZARDS_PART)


@dataclass(frozen=True, kw_only=True, repr=False)
class SurvivalResult(ResultPart):
    """Kaplan–Meier curves with the log-rank test and, if the study names columns, Cox's model.

    Attributes
    ----------
    time, y, x
        The columns of the times, of the event, and of the groups. A whole cohort has no `x`.
    event, censored
        The level of y that is the event, and those that count as censored.
    curves
        One for each group with records. Each has `group`, `n`, `events` and `median`, and for each
        of its `times` the `survival`, `se`, `low`, `high`, `at_risk` and whether it was `skipped`.
    confidence, interval_type
        The level of the intervals, and their transform, as R's `conf.type` names it.
    statistic, dof, pvalue, statistic_step
        The log-rank test, within sites if `stratified_by` says so. Its χ² was rounded down to a
        multiple of the step.
    untested, untested_reason
        If there are groups and no test: a code such as "few_events", and the words for it.
    reliable
        False if a warning says that the log-rank test's p-value cannot be trusted.
    is_approximate
        Whether the test may have tied different times. Then only its first digits hold.
    n, excluded_is_small
        The records in the curves, and whether `excluded` is withheld and known to be small.
    survival_step, precision
        Each survival is rounded to a multiple of the first. The second says which times may have
        counted as tied.
    model
        Cox's model, with its own records and its tests of proportional hazards. Its `coefficients`
        are also this result's. If it could not be fitted, it has a `reason`.
    obstruction, reason
        If there are no curves: a code such as "small_groups", and the words for it. Only a model or
        another analysis beside them gives such a result.
    """

    kind: ClassVar[str] = "survival"

    time: str
    y: str
    x: str | None = None
    event: str
    censored: tuple[str, ...] = ()
    curves: tuple[SurvivalCurve, ...] = ()
    confidence: float = 0.95
    interval_type: Literal["log-log"] = "log-log"
    statistic: float | None = None
    dof: int | None = None
    pvalue: float | None = None
    statistic_step: float | None = None
    untested: str | None = None
    untested_reason: str | None = None
    reliable: bool = True
    is_approximate: bool = False
    n: int | None = None
    excluded_is_small: bool = False
    survival_step: float | None = None
    precision: str = ""
    model: RegressionResult | None = None
    obstruction: str | None = None
    reason: str | None = None

    @property
    def coefficients(self) -> tuple[Coefficient, ...]:
        """The log hazard ratios of Cox's model, if it was fitted."""
        return self.model.coefficients if self.model else ()

    @property
    def events(self) -> int | None:
        """The events in all the curves, unless they are withheld."""
        counts = [curve.events for curve in self.curves if curve.events is not None]
        return sum(counts) if counts and len(counts) == len(self.curves) else None

    @property
    def subject(self) -> str:
        """The curves in a line, such as "days to died = yes, by arm"."""
        text = f"{self.time} to {self.y} = {self.event}"
        return f"{text}, by {self.x}" if self.x else text

    @property
    @override
    def heading(self) -> str:
        # A study can ask for the same curves with another test, or with another model.
        text = f"Survival: {self.subject}"
        if self.stratified_by:
            text += ", tested within sites"
        if self.model:
            terms = joined([*self.model.columns, *self.model.interactions])
            text += f", with Cox's model on {terms}"
        return text

    @property
    @override
    def failure(self) -> str | None:
        if self.reason is None or self.coefficients:
            return None
        # A warning about the data can point to the cause, and one says why there is no model.
        warnings = run_text.without_quiet(self.warnings, self)
        others = [warning for warning in warnings if self.reason not in warning]
        return " ".join([f"there are no curves: {self.reason}.", *others])

    @property
    @override
    def findings(self) -> tuple[Finding, ...]:
        log_rank = Finding(
            name=self.subject,
            statistic=math.nan if self.statistic is None else self.statistic,
            pvalue=math.nan if self.pvalue is None else self.pvalue,
            pvalue_method="untested" if self.pvalue is None else "asymptotic",
            pvalue_adjusted=None,
            dof=self.dof or 0,
            n=self.n or 0,
            reliable=self.reliable,
            marginals=(self._groups,) if self.x else (),
            statistic_step=self.statistic_step,
            excluded=self.excluded,
            excluded_bounds=self.excluded_bounds,
        )
        return log_rank, *(self.model.findings if self.model else ())

    @override
    def with_excluded(self, records: int) -> Self:
        # The curves and the model each count those themselves, within the subgroup.
        return self

    @override
    def with_excluded_bounds(self, records: RecordBounds) -> Self:
        model = self.model
        if model and model.excluded is None:
            model = model.with_excluded_bounds(records)
        if self.excluded is not None:
            return replace(self, model=model)
        bounds = bounds_left_out(records, self.n)
        least, most = bounds or (0, None)
        is_small = least > 0 and most is not None and most < (self.min_cell or 0)
        return replace(self, model=model, excluded_bounds=bounds, excluded_is_small=is_small)

    @property
    @override
    def records_counted(self) -> tuple[int | None, ...]:
        return self.n, *(self.model.records_counted if self.model else ())

    @override
    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        model = fields.get("model") or {}
        return fields | {"coefficients": model.get("coefficients", [])}

    @override
    def chapter(self, room: Room) -> Chapter:
        own = Chapter(
            title=self.heading,
            main_figures=self._figures() if room.plotted_effects else (),
            main_tables=[self._groups_table(), self._times_table()] if self.curves else (),
            facts=list(self._facts()),
            exclusions=[self._left_out_sentence()] if self.curves else (),
        )
        if self.model is None:
            return own
        model = self.model.chapter(room)
        tables = [
            replace(table, caption=f"Cox's model. {table.caption}") for table in model.main_tables
        ]
        return replace(
            own,
            main_tables=[*own.main_tables, *tables],
            tables=model.tables,
            facts=[*own.facts, *_model_facts(self.model, room)],
            figures=model.figures,
            exclusions=[*own.exclusions, *(f"Cox's model: {text}" for text in model.exclusions)],
        )

    @override
    def methods_sentences(self) -> Iterator[str]:
        # A paragraph has each sentence once. So one is either the same for all of a study's curves,
        # or says which it is about.
        yield (
            f"The event was {self.y} = {self.event}, and the variable {self.time} gave the length "
            "of follow-up."
        )
        if len(self.censored) > 1:
            yield f"All other levels of {self.y} counted as censored."
        if self.curves:
            yield from self._about_curves()
        else:
            yield f"Kaplan–Meier curves of {self.subject} could not be given."
        if self.model:
            yield from self.model.methods_sentences()

    @override
    def sheet_rows(self) -> list[SheetRow]:
        rows = [{"part": "curve"} | row for curve in self.curves for row in curve.sheet_rows()]
        if self.reason:
            rows.append({"part": "curve", "obstruction": self.obstruction, "reason": self.reason})
        elif self.x:
            test = {"statistic": self.statistic, "dof": self.dof, "pvalue": self.pvalue}
            row: SheetRow = {"part": "log-rank", **test, "n": self.n, "reliable": self.reliable}
            if self.untested:
                row |= {"obstruction": self.untested, "reason": self.untested_reason}
            rows.append(row)
        if self.model:
            rows += [{"part": "cox"} | row for row in self.model.sheet_rows()]
            if overall := self.model.proportional_hazards_overall:
                rows.append({"part": _HAZARDS_PART} | asdict(overall) | {"name": "all terms"})
        return rows

    @override
    def rows_in_study(self) -> list[SheetRow]:
        if self.model is None:
            return self.sheet_rows()
        model = {"model": self.model.formula, "family": self.model.family}
        return [model | row if row["part"] in _MODEL_PARTS else row for row in self.sheet_rows()]

    @override
    def appended_columns(self) -> list[SheetRow]:
        # The curves are pooled, and the model is within sites, whatever the test is.
        by_part: dict[str, SheetRow] = {"curve": {}, "log-rank": self._strata_column()}
        by_part |= {part: {"strata": "site"} for part in _MODEL_PARTS}
        return [by_part[row["part"]] for row in self.sheet_rows()]

    @property
    def _groups(self) -> Marginal:
        levels = tuple(curve.group for curve in self.curves)
        totals = tuple(curve.n for curve in self.curves)
        return Marginal(name=self.x or "", levels=levels, totals=totals)

    @property
    def _labelled_curves(self) -> list[tuple[str, SurvivalCurve]]:
        return list(zip(self._groups.shown_levels, self.curves, strict=True))

    @property
    def _level(self) -> str:
        return phrases.percent(self.confidence)

    @property
    def _test_name(self) -> str:
        return "log-rank test within sites" if self.stratified_by else "log-rank test"

    def _groups_table(self) -> TextTable:
        rows = [
            TableRow(label, [f"{curve.n:,}", phrases.count(curve.events), curve.written_median])
            for label, curve in self._labelled_curves
        ]
        notes = []
        if any(curve.events is None for curve in self.curves):
            notes.append(
                f"Events are withheld, since in some group fewer than {self.min_cell} records have "
                "the event, or lack it."
            )
        if any(curve.median_withheld for curve in self.curves):
            notes.append(f"A median is withheld without {self.min_cell} records on each side.")
        headings = [self.x or "", "Records", "Events", "Median"]
        return TextTable("Median survival", headings, rows, notes)

    def _times_table(self) -> TextTable:
        rows = []
        for label, curve in self._labelled_curves:
            if self.x:
                rows.append(TableRow(f"{self.x} = {label}"))
            rows += curve.table_rows(indented=bool(self.x))
        headings = [self.time, "At risk", f"Survival ({self._level} CI)"]
        return TextTable("Kaplan–Meier estimates", headings, rows, list(self._times_notes()))

    def _times_notes(self) -> Iterator[str]:
        yield f"Intervals are {self.interval_type}, from Greenwood's variance."
        if any(curve.lacks_an_interval for curve in self.curves):
            yield "An estimate of 0% or 100% has none, but is not certain."
        if any(curve.passes_follow_up for curve in self.curves):
            yield f"{phrases.NOT_APPLICABLE} Past the last follow-up, survival is not known."
        if any(any(curve.skipped) for curve in self.curves):
            yield self._skipping_rule()
        if any(curve.skipped[-1] for curve in self.curves):
            yield (
                "Ending the follow-up at a late time can show it: see 'A late time is skipped' in "
                "docs/reference/survival.md."
            )

    def _skipping_rule(self) -> str:
        k = self.min_cell or 0
        return (
            f"A time is skipped if 1 to {k - 1} events lie between it and the last time shown, or "
            f"after it, or if fewer than {k} records are left. One that is close to the time "
            "before it can be skipped with no event too."
        )

    def _facts(self) -> Iterator[Fact]:
        censored = listing(self.censored) or "nothing"
        yield Fact("event", f"{self.y} = {self.event!r}; censored: {censored}", is_prose=True)
        if self.n is None:
            yield Fact("curves", f"none: {self.reason}", is_prose=True)
            return
        if self.excluded_is_small:
            yield Fact("records", f"{self.n:,} (<{self.min_cell} left out)")
        else:
            yield Fact("records", phrases.records(self.n, self.excluded, self.excluded_bounds))
        if self.x:
            yield Fact("log-rank test", self._test_in_words(), is_prose=True)
        yield Fact("precision", self._precision_in_words(), is_prose=True)

    def _test_in_words(self) -> str:
        if self.statistic is None or self.pvalue is None:
            return "none; a warning says why"
        statistic = phrases.statistic(self.statistic, self.statistic_step)
        text = f"χ² = {statistic}, dof = {self.dof}, {phrases.pvalue_clause(self.pvalue, False)}"
        if self.is_approximate:
            text = _rough_test(self.statistic, self.dof, self.pvalue)
        if self.stratified_by:
            text += ", within sites"
        return text if self.reliable else f"{text} (unreliable)"

    def _precision_in_words(self) -> str:
        sentences = [self.precision]
        if self.survival_step:
            sentences.append(f"Survival is rounded to steps of {Fraction(self.survival_step)}.")
        if self.statistic_step:
            sentences.append(f"χ² is {phrases.rounding(self.statistic_step)}.")
        return " ".join(sentences)

    def _left_out_sentence(self) -> str:
        if self.excluded_is_small:
            return f"Fewer than {self.min_cell} records were left out. Their number is withheld."
        return run_text.records_left_out(self, ())

    def _figures(self) -> list[Figure]:
        if not self.curves:
            return []
        plotted = [curve.plotted(label) for label, curve in self._labelled_curves]
        first, *others = survival_plots(plotted, self.time, self.x or "", self._level)
        if any(curve.is_rounded for curve in self.curves):
            first = replace(first, legend=f"{first.legend} Numbers at risk are rounded down.")
        return [first, *others]

    def _about_curves(self) -> Iterator[str]:
        yield (
            f"Survival was estimated by the Kaplan–Meier method, with {self._level} "
            f"{self.interval_type} confidence intervals from Greenwood's variance."
        )
        yield (
            "The curves came from secret-shared counts, and equal those of the pooled records up "
            "to rounding, except that very close or extreme times can count as tied."
        )
        records = f"{self.n:,} complete records"
        curves = f"The curves of {self.y} by {self.x} ({records})"
        if not self.x:
            yield f"The overall curve of {self.y} had {records}."
        elif self.pvalue is None:
            yield f"{curves} could not be compared by the {self._test_name}."
        else:
            yield f"{curves} were compared by the {self._test_name}."


def _rough_test(statistic: float, dof: int | None, pvalue: float) -> str:
    """Write a test whose z is known to a few hundredths, with only the digits that hold."""
    clause = f"p ≈ {pvalue:.1g}" if pvalue >= _LEAST_ROUGH_PVALUE else f"p < {_LEAST_ROUGH_PVALUE}"
    return f"χ² ≈ {statistic:.{1 if statistic < 10 else 0}f}, dof = {dof}, {clause}"


def _model_facts(model: RegressionResult, room: Room) -> Iterator[Fact]:
    """Label the facts of Cox's model, and explain those that differ from the curves' own."""
    # The model's event is that of the curves, and is named once.
    for fact in replace(model, event=None).chapter(room).facts:
        yield fact._replace(label=f"Cox {fact.label}")
    if model.n_bounds:
        yield Fact(
            "Cox ranges",
            "The model has only the records with all its columns. Their exact number is withheld, "
            "since it could show a small count, such as how few lack a value.",
            is_prose=True,
        )
    if model.coefficients:
        yield Fact(
            "Cox precision",
            "Log hazard ratios are within 0.01 standard errors of those on the pooled records, so "
            "a last printed digit can differ from other software's.",
            is_prose=True,
        )
