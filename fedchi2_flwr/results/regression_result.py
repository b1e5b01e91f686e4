"""A regression model: each column's effect on the outcome, adjusted for the other columns."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import ClassVar, Literal, Self

from typing_extensions import override

from fedchi2_flwr.render import charts
from fedchi2_flwr.render.document import Chapter, Fact, Figure, Room, TableRow, TextTable
from fedchi2_flwr.render.spreadsheet import SheetRow
from fedchi2_flwr.results import coefficients, phrases, run_text
from fedchi2_flwr.results.base import ResultPart
from fedchi2_flwr.results.coefficients import Coefficient, ColumnTest, HazardsTest, ModelMeasure
from fedchi2_flwr.results.finding import Finding, RecordBounds, bounds_left_out
from fedchi2_flwr.text import joined, listing

_FAMILY_NAMES = {"logistic": "logistic", "poisson": "Poisson", "linear": "linear", "cox": "Cox"}
_FITTED_BY = {"linear": "least squares", "cox": "maximum partial likelihood"}
_BASELINES = {
    "odds_ratio": "odds",
    "rate_ratio": "rate",
    "risk_ratio": "risk",
    "difference": "mean",
}
# Beyond this, e to the power of a number is no float.
_LARGEST_LOG = 700


@dataclass(frozen=True, kw_only=True, repr=False)
class RegressionResult(ResultPart):
    """A logistic, Poisson, linear or Cox model.

    Attributes
    ----------
    family, y, columns, interactions, exposure
        The model. With `stratified_by`, each site has its own intercept, which never left it.
    time
        In Cox's model, the column of times. Each site has its own baseline hazard.
    event, non_events
        For an outcome with levels, the one that counts as the event, and all the others.
    coefficients
        Each with `name`, `level`, `estimate`, `se`, `low`, `high` and `pvalue`, on the scale of the
        link. The intercept comes first, unless the sites have their own.
    measure
        What a coefficient stands for: the logarithm of an "odds_ratio", a "rate_ratio", a
        "risk_ratio" or a "hazard_ratio", or a "difference".
    references
        The level of each categorical column that its others are compared with.
    tests
        For each column or interaction with several coefficients, the test of all of them.
    proportional_hazards, proportional_hazards_overall
        In Cox's model, the test of proportional hazards for each term, and for all together.
    n, events, sites_with_records
        The records used, the sum of their outcomes, and if stratified the sites that have any.
    n_bounds, events_bounds, residual_dof_bounds
        The least and the most, if the exact numbers are None since they would show a small count
        beside another analysis of the study. A linear model's tests then use the least, and its
        `residual_sd` is None too. A numeric outcome has no `events_bounds`.
    pvalues_are_bounds
        Whether a linear model's most degrees of freedom would give notably narrower intervals, or
        make a test significant. The true p-values are then at most those given.
    excluded_is_small
        Whether `excluded` is withheld, and known to be from 1 to `min_cell` - 1.
    robust, residual_dof, residual_sd, steps
        Whether the errors are the sandwich's, the records less all coefficients and intercepts, a
        linear model's residual SD, and how many of Newton's steps were opened.
    reliable
        False if a warning says that the p-values cannot be trusted.
    obstruction, reason
        If the model could not be fitted: a code such as "separation", and the words for it. There
        are then no coefficients. Only a study with several analyses gives such a result.
    """

    kind: ClassVar[str] = "regression"

    family: Literal["logistic", "poisson", "linear", "cox"]
    y: str
    columns: tuple[str, ...]
    interactions: tuple[str, ...] = ()
    exposure: str | None = None
    time: str | None = None
    event: str | None = None
    non_events: tuple[str, ...] = ()
    confidence: float = 0.95
    coefficients: tuple[Coefficient, ...] = ()
    measure: ModelMeasure | None = None
    references: dict[str, str] = field(default_factory=dict, hash=False)
    tests: tuple[ColumnTest, ...] = ()
    proportional_hazards: tuple[HazardsTest, ...] = ()
    proportional_hazards_overall: HazardsTest | None = None
    n: int | None = None
    events: int | None = None
    n_bounds: tuple[int, int] | None = None
    events_bounds: tuple[int, int] | None = None
    residual_dof_bounds: tuple[int, int] | None = None
    pvalues_are_bounds: bool = False
    sites_with_records: int | None = None
    excluded_is_small: bool = False
    robust: bool = False
    residual_dof: int | None = None
    residual_sd: float | None = None
    steps: int | None = None
    reliable: bool = True
    obstruction: str | None = None
    reason: str | None = None

    @property
    def formula(self) -> str:
        """The model in a line, such as "died ~ arm + age", which tells it from a study's others."""
        outcome = f"({self.time}, {self.y})" if self.time else self.y
        text = f"{outcome} ~ {' + '.join((*self.columns, *self.interactions))}"
        if self.exposure:
            text += f", per {self.exposure}"
        if self.stratified_by:
            text += ", within sites"
        return text

    @property
    def effects(self) -> tuple[Coefficient, ...]:
        """The coefficients other than the intercept."""
        return self.coefficients if self.stratified_by else self.coefficients[1:]

    @property
    @override
    def heading(self) -> str:
        return f"{self.family.capitalize()} regression: {self.formula}"

    @property
    @override
    def failure(self) -> str | None:
        if self.reason is None:
            return None
        # A warning about the data, such as of a level "?", can point to the cause.
        warnings = run_text.without_quiet(self.warnings, self)
        others = [warning for warning in warnings if self.reason not in warning]
        return " ".join([f"the model was not fitted: {self.reason}.", *others])

    @property
    @override
    def findings(self) -> tuple[Finding, ...]:
        untested = Finding(
            name=self.formula,
            statistic=math.nan,
            pvalue=math.nan,
            pvalue_adjusted=None,
            dof=0,
            n=self.n or 0,
            reliable=self.reliable,
            excluded=self.excluded,
            excluded_bounds=self.excluded_bounds,
        )
        findings = []
        for name, own, test in self._terms():
            finding = replace(untested, name=name)
            if test is None:
                (only,) = own
                statistic = only.estimate / only.se
                dof = self._least_dof if self.family == "linear" else None
                finding = _tested(finding, statistic, dof or 0, only.pvalue)
            elif test.statistic is not None and test.pvalue is not None:
                finding = _tested(finding, test.statistic, test.dof, test.pvalue)
            findings.append(finding)
        return tuple(findings) or (untested,)

    @override
    def with_excluded(self, records: int) -> Self:
        # A model counts those itself, within its subgroup and under min_cell.
        return self

    @property
    @override
    def records_counted(self) -> tuple[int | None]:
        return (self.n,)

    @override
    def with_excluded_bounds(self, records: RecordBounds) -> Self:
        bounds = bounds_left_out(records, self.n)
        least, most = bounds or (0, None)
        is_small = least > 0 and most is not None and most < (self.min_cell or 0)
        return replace(self, excluded_bounds=bounds, excluded_is_small=is_small)

    @override
    def to_markdown(self) -> str:
        """Return the table with its caption and notes, and then any warnings."""
        table = run_text.standing_alone(self._table(), self)
        notes = [f"{self.heading}."]
        if self._written_n:
            events = f", with {self._written_events} events" if self._written_events else ""
            notes.append(f"N = {self._written_n}{events}.")
        table = replace(table, notes=[*notes, *table.notes])
        return run_text.markdown_with_warnings(table, self)

    @override
    def chapter(self, room: Room) -> Chapter:
        return Chapter(
            title=self.heading,
            main_tables=[self._table()],
            facts=list(self._facts()),
            figures=self._forest_plots() if len(self.effects) <= room.plotted_effects else (),
            exclusions=[] if self.reason else [self._left_out_sentence()],
        )

    @override
    def methods_sentences(self) -> Iterator[str]:
        family = _FAMILY_NAMES[self.family]
        terms = joined([*self.columns, *(f"the interaction {name}" for name in self.interactions)])
        outcome = self._outcome_in_words()
        if self.time:
            outcome = f"the hazard of {outcome}"
        subject = f"{family} regression of {outcome} on {terms}"
        if self.exposure:
            subject += f", with the logarithm of {self.exposure} as an offset"
        if self.time:
            subject += ", stratified by site, with Efron's method for ties"
        elif self.stratified_by:
            subject += ", with a fixed intercept for each site"
        if self.measure is None:
            yield f"A {subject} could not be fitted."
            return
        fitted_by = _FITTED_BY.get(self.family, "maximum likelihood")
        yield f"We fitted a {subject}, by {fitted_by} on the {self._written_n} complete records."
        yield (
            "The sites' scores and information matrices stayed secret-shared, and the estimates "
            "equal those of the pooled records up to rounding."
        )
        distribution = "t" if self.family == "linear" else "Wald"
        report = f"We report {self._measure_name}s with {self._level} {distribution} intervals"
        if self.robust:
            report += f", from robust ({self._sandwich}) standard errors"
        yield f"{report}."
        if self.tests:
            yield f"Terms with several coefficients were tested as a whole by {self._test_name}."
        if self._has_tested_hazards:
            yield (
                "Proportional hazards were tested by Grambsch and Therneau's score test, against a "
                "linear change of each log hazard ratio with time."
            )

    @override
    def sheet_rows(self) -> list[SheetRow]:
        if self.measure is None:
            return [{"name": None, "obstruction": self.obstruction, "reason": self.reason}]
        tests = {test.name: test for test in self.tests}
        of_hazards = {test.name: test.pvalue for test in self.proportional_hazards}
        rows = []
        for coefficient in self.coefficients:
            row = asdict(coefficient)
            if self.measure != "difference":
                row[self.measure] = _exp(coefficient.estimate)
                row[f"{self.measure}_low"] = _exp(coefficient.low)
                row[f"{self.measure}_high"] = _exp(coefficient.high)
            test = tests.get(coefficient.name)
            row["reference"] = self.references.get(coefficient.name)
            row["column_pvalue"] = test.pvalue if test else None
            if of_hazards:
                row["proportional_hazards_pvalue"] = of_hazards[coefficient.name]
            row |= {"n": self.n, "reliable": self.reliable}
            if self.n_bounds:
                row["n_low"], row["n_high"] = self.n_bounds
                row["pvalue_is_bound"] = self.pvalues_are_bounds
            rows.append(row)
        return rows

    @override
    def rows_in_study(self) -> list[SheetRow]:
        model = {"model": self.formula, "family": self.family}
        return [model | row for row in self.sheet_rows()]

    @property
    def _written_n(self) -> str:
        return _written_count(self.n, self.n_bounds)

    @property
    def _written_events(self) -> str:
        return _written_count(self.events, self.events_bounds)

    @property
    def _least_dof(self) -> int | None:
        return self.residual_dof_bounds[0] if self.residual_dof_bounds else self.residual_dof

    @property
    def _measure_name(self) -> str:
        return (self.measure or "estimate").replace("_", " ")

    @property
    def _level(self) -> str:
        return phrases.percent(self.confidence)

    @property
    def _sandwich(self) -> str:
        return "HC1" if self.family == "linear" else "HC0"

    @property
    def _test_name(self) -> str:
        return "an F test" if self.family == "linear" else "Wald's χ² test"

    @property
    def _has_tested_hazards(self) -> bool:
        return any(test.pvalue is not None for test in self.proportional_hazards)

    def _terms(self) -> Iterator[tuple[str, list[Coefficient], ColumnTest | None]]:
        """Yield each column or interaction, its coefficients, and their test if it has several."""
        tests = {test.name: test for test in self.tests}
        for name, own in groupby(self.effects, key=lambda effect: effect.name):
            yield name, list(own), tests.get(name)

    def _outcome_in_words(self) -> str:
        if self.event is None:
            return self.y
        if len(self.non_events) > 1:
            return f"{self.y} = {self.event} (against all its other levels together)"
        return f"{self.y} = {self.event}"

    def _facts(self) -> Iterator[Fact]:
        if self.event is not None:
            others = listing(self.non_events) or "nothing"
            if len(self.non_events) > 1:
                others += " together"
            yield Fact("event", f"{self.y} = {self.event!r}, against {others}", is_prose=True)
        records = self._written_n
        if not records:
            return
        if self.excluded_is_small:
            records += f" (<{self.min_cell} left out)"
        elif self.n is not None:
            records = phrases.records(self.n, self.excluded, self.excluded_bounds)
        yield Fact("records", records)
        if self._written_events:
            yield Fact("events", self._written_events)
        if self.sites_with_records is not None:
            own = "baselines" if self.time else "intercepts"
            yield Fact(own, f"one for each of {self.sites_with_records:,} sites")
        if self.residual_sd is not None:
            sd = coefficients.to_its_accuracy(self.residual_sd, self.residual_sd / 10)
            dof = f"{self.residual_dof:,} degrees of freedom"
            yield Fact("residual SD", f"{sd}, on {dof}")

    def _left_out_sentence(self) -> str:
        if self.excluded_is_small:
            return f"Fewer than {self.min_cell} records were left out. Their number is withheld."
        return run_text.records_left_out(self, ())

    def _written(self, coefficient: Coefficient) -> str:
        if self.measure == "difference":
            return coefficients.as_difference(coefficient)
        return coefficients.as_ratio(coefficient)

    def _table(self) -> TextTable:
        if self.measure is None:
            return TextTable(
                caption=f"No estimates for {self._outcome_in_words()}",
                headings=["", "Estimate"],
                rows=[TableRow(name, [phrases.NOT_APPLICABLE]) for name in self.columns],
                notes=[f"The model was not fitted: {self.reason}."],
            )
        measure = self._measure_name.capitalize()
        headings = ["", f"{measure} ({self._level} CI)", "p"]
        if self.tests:
            headings.append("Overall p")
        return TextTable(
            caption=f"{measure}s for {self._outcome_in_words()}",
            headings=headings,
            rows=list(self._rows(self.measure)),
            notes=list(self._table_notes()),
        )

    def _rows(self, measure: ModelMeasure) -> Iterator[TableRow]:
        for name, own, test in self._terms():
            if own[0].level is None:
                yield TableRow(name, self._cells(own[0]))
                continue
            yield TableRow(name, ["", "", self._pvalue(test.pvalue)] if test else [])
            if name in self.references:
                yield TableRow(self.references[name], ["reference"], indented=True)
            for coefficient in own:
                yield TableRow(coefficient.level or "", self._cells(coefficient), indented=True)
        if not self.stratified_by:
            label = f"Intercept (baseline {_BASELINES[measure]})"
            yield TableRow(label, [self._written(self.coefficients[0])])

    def _cells(self, coefficient: Coefficient) -> list[str]:
        return [self._written(coefficient), self._pvalue(coefficient.pvalue)]

    def _pvalue(self, pvalue: float | None) -> str:
        text = coefficients.short_pvalue(pvalue)
        if self.pvalues_are_bounds and text[0].isdigit():
            text = f"≤{text}"
        return text if self.reliable else f"{text}?"

    def _table_notes(self) -> Iterator[str]:
        adjusted_for = ["the other columns"] if len(self.columns) > 1 else []
        adjusted_for += ["the site"] if self.stratified_by else []
        if adjusted_for:
            yield f"Each is adjusted for {joined(adjusted_for)}."
        if any(name not in self.references for name in self.columns):
            yield "A number's effect is that of one unit more."
        if self.exposure:
            yield f"Rates are per unit of {self.exposure}."
        if self.interactions:
            yield (
                "For a column in an interaction, the main effect and its test hold where the other "
                "column is at its reference level, or at 0. The interaction's rows say how that "
                "effect changes."
            )
        if self.tests:
            yield f"Overall p: {self._test_name} of all the term's coefficients."
        if self._has_tested_hazards:
            yield self._hazards_note()
        if self.robust:
            yield f"Standard errors are robust ({self._sandwich})."
        if self.robust and self.references:
            yield "Those are too small for a level with only a few records."
        if self.measure != "difference" and not all(map(coefficients.is_plain_ratio, self.effects)):
            yield "A ratio that is written with exp reads better in another unit, set by a formula."
        if self.n_bounds:
            yield (
                "The number of records is a range, since the study's exact numbers would show a "
                "small count. With few columns, the estimates and their errors can still give it."
            )
        if self.pvalues_are_bounds:
            yield "≤ The p-values and intervals are those of the fewest records that fit."
        if not self.reliable:
            yield "? Unreliable; a warning of the result says why."

    def _hazards_note(self) -> str:
        tests = list(self.proportional_hazards)
        if len(tests) > 1 and self.proportional_hazards_overall:
            tests.append(self.proportional_hazards_overall)
        pvalues = [
            f"{test.name or 'all together'} "
            + ("not given" if test.pvalue is None else coefficients.short_pvalue(test.pvalue))
            for test in tests
        ]
        return (
            f"Test of proportional hazards, p: {'; '.join(pvalues)}. A small p suggests that the "
            "hazard ratio changes with time, so that the one above is an average."
        )

    def _forest_plots(self) -> list[Figure]:
        """Draw ratios. Differences have each column's own unit, and so no common axis."""
        can_be_drawn = self.effects and all(map(coefficients.is_plain_ratio, self.effects))
        if self.measure == "difference" or not can_be_drawn:
            return []
        rows = []
        for name, own, _ in self._terms():
            if own[0].level is not None:
                against = f", against {self.references[name]}" if name in self.references else ""
                rows.append(charts.ForestRow(name + against))
            else:
                rows.append(charts.ForestRow(name))
            for each in own:
                interval = math.exp(each.low), math.exp(each.estimate), math.exp(each.high)
                label = "per unit" if each.level is None else each.level
                rows.append(charts.ForestRow(label, interval, self._written(each)))
        title = f"{self._measure_name.capitalize()} ({self._level} CI)"
        return [charts.forest_plot(rows, title, f"{title} for {self._outcome_in_words()}")]


def _written_count(exact: int | None, bounds: tuple[int, int] | None) -> str:
    if bounds:
        least, most = bounds
        return f"{least:,}" if least == most else f"{least:,}–{most:,}"
    return "" if exact is None else f"{exact:,}"


def _tested(finding: Finding, statistic: float, dof: int, pvalue: float) -> Finding:
    return replace(finding, statistic=statistic, dof=dof, pvalue=pvalue, pvalue_method="asymptotic")


def _exp(log: float) -> float:
    return math.exp(log) if log < _LARGEST_LOG else math.inf
