"""Effects of each level of x against a reference, on one outcome of y.

An effect compares two rows on one column, so a larger table is cut into 2×2 tables. Each has a
level and the reference as its rows, and the outcome and all other outcomes as its columns. With the
reference "placebo" and the outcome "died":

=======  ====  ====  ====  ==================================
x        well  ill   died  Its 2×2 table, and odds ratio
=======  ====  ====  ====  ==================================
placebo  50    30    20
low      60    30    10    [[10, 90], [20, 80]], which is 0.44
high     70    25    5     [[5, 95], [20, 80]], which is 0.21
=======  ====  ====  ====  ==================================

So a ratio below 1 means that the level has the outcome less often than the reference. The intervals
are not adjusted for their number. `stats.effects` and `stats.mantel_haenszel` have the formulas and
their sources.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.two_way import Pearson, TwoWay
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.shared_settings import Outcome, ReferenceLevel
from fedchi2_flwr.stats import effects, mantel_haenszel, sparse_strata
from fedchi2_flwr.stats.effects import Effect, Homogeneity, Interval, Measure
from fedchi2_flwr.stats.mantel_haenszel import OddsTerms
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.settings import Settings
from fedchi2_flwr.study.variables import Value, Variable
from fedchi2_flwr.text import joined, suggestion

# For each measure: the estimate with its interval, and whether a zero cell was corrected for.
Estimates = Iterable[tuple[Measure, Interval, bool]]
# It takes strata × (level, reference) × (outcome, other outcomes).
Estimator = Callable[[Counts], Estimates]

_NO_REFERENCE = Template(
    "no-reference",
    "There are no effects for {column!r}, because {level!r} has no records or is withheld. Choose "
    "another with --{setting}.",
)
_NEEDS_TABLE = Template(
    "effects-need-table",
    "--reference and --outcome are for effects, which need the pooled table. Pass --method table.",
)
NO_COMMON_ODDS = Template(
    "no-common-odds",
    "An odds ratio is left out, because zero cells in every stratum make it 0 or infinite.",
)
_SPARSE_FOR_HOMOGENEITY = Template(
    "sparse-homogeneity",
    "A Breslow–Day test is left out for {test}, because some strata have too few records in some "
    "cell for its p-value to hold. The common odds ratio and its test do not need that.",
    informs=True,
)


class Contrast(Settings, frozen=True):
    """The direction of the effects: which level is the baseline, and which outcome is counted."""

    reference: ReferenceLevel = None
    outcome: Outcome = None

    def check(self, question: Question, table: Table) -> None:
        """Refuse a level that does not exist, as soon as the levels are known."""
        if self == Contrast():
            return
        x, y = _variables(question, table)
        for variable, level in ((x, self._reference_of(x)), (y, self.outcome)):
            if level is not None and variable.size:
                _index_of(variable, level)

    def _reference_of(self, x: Variable) -> Value | None:
        """Return x's reference level. A study with models names it by its column."""
        if isinstance(self.reference, str) and x.key(self.reference) not in x.places:
            name, _, level = self.reference.partition("=")
            if level and canonical(name) == canonical(x.name):
                return level
        if not isinstance(self.reference, dict):
            return self.reference
        levels = {canonical(name): level for name, level in self.reference.items()}
        return levels.get(canonical(x.name))

    def warn_if_unused(self, run: FinishedRun) -> None:
        """Warn an analyst who set a direction that sealed cells give no effects."""
        if self != Contrast():
            run.warn(_NEEDS_TABLE())

    def indices(
        self, run: FinishedRun, table: Table, rows: Counts, columns: Counts
    ) -> tuple[int, int] | None:
        """Return the reference's row and the outcome's column, or None if there are no effects.

        By default they are the first row and the last column with records. `rows` and `columns` are
        the totals, in which a withheld row has 0.
        """
        x, y = _variables(run.question, table)
        reference = _chosen_index(run, "reference", self._reference_of(x), x, rows, default=0)
        if reference is None:
            return None
        outcome = _chosen_index(run, "outcome", self.outcome, y, columns, default=-1)
        if outcome is None:
            return None
        return reference, outcome

    def crude(
        self, run: FinishedRun, table: Table, measured: TwoWay, confidence: float
    ) -> tuple[Effect, ...]:
        """Return the odds ratios, risk ratios and risk differences of a table without strata.

        There are none unless its cells were opened without noise.
        """
        counts = measured.all_counts if isinstance(measured, Pearson) else None
        if counts is None:
            self.warn_if_unused(run)
            return ()

        def estimate(stack: Counts) -> Estimates:
            return effects.of_two_by_two(stack[0], confidence)

        # Any further row is the sum of the withheld rows, which is no level.
        levels = run.question.block(table).rows
        return self.effects(run, table, counts[None, :levels], estimate)

    def effects(
        self, run: FinishedRun, table: Table, stack: Counts, estimate: Estimator
    ) -> tuple[Effect, ...]:
        """Return each level's effects against the reference, from strata × rows × columns."""
        rows = stack.sum(axis=(0, 2))
        columns = stack.sum(axis=(0, 1))
        indices = self.indices(run, table, rows, columns)
        if indices is None:
            return ()
        reference, outcome = indices
        with_outcome = stack[:, :, outcome]
        without_outcome = stack.sum(axis=2) - with_outcome
        two_columns = np.stack([with_outcome, without_outcome], axis=2)
        found: list[Effect] = []
        for level in np.flatnonzero(rows).tolist():
            if level != reference:
                estimates = estimate(two_columns[:, [level, reference]])
                found += labelled(run.question, table, level, reference, outcome, estimates)
        return tuple(found)


def labelled(
    question: Question, table: Table, level: int, reference: int, outcome: int, estimates: Estimates
) -> Iterator[Effect]:
    """Yield each estimate as an effect that names its two rows and its column."""
    x, y = _variables(question, table)
    for measure, (estimate, low, high, confidence), corrected in estimates:
        yield Effect(
            measure=measure,
            estimate=estimate,
            low=low,
            high=high,
            level=x.labels[level],
            reference=x.labels[reference],
            outcome=y.labels[outcome],
            confidence=confidence,
            corrected=corrected,
        )


def common_odds_ratio(confidence: float, run: FinishedRun) -> Estimator:
    """Return the estimator of Mantel and Haenszel's common odds ratio, Σ ad/n over Σ bc/n.

    Its interval is Wald's on the log scale, with the variance of Robins, Breslow and Greenland. A
    zero cell in some strata needs no correction. If either sum is 0, the ratio is left out.
    """

    def estimate(stack: Counts) -> Estimates:
        concordant, discordant = mantel_haenszel.diagonals(stack).tolist()
        if not (concordant and discordant):
            run.warn(NO_COMMON_ODDS())
            return []
        ratio = concordant / discordant
        log_variance = mantel_haenszel.odds_terms(stack, ratio).log_variance(concordant, ratio)
        return [("odds_ratio", effects.of_ratio(ratio, log_variance, confidence), False)]

    return estimate


def stratified_name(run: FinishedRun, table: Table, by_site: bool) -> str:
    """Tell a stratified test from a study's others, as in "arm × died within ward and site"."""
    if len(run.tables) > 1:
        # One note then stands for all the tests that it concerns.
        return f"some of a screening's {len(run.tables):,} tables"
    names = run.names(table)
    strata = [*names[:-2], "site"] if by_site else names[:-2]
    return f"{' × '.join(names[-2:]) or 'the table'} within {joined(strata) or 'strata'}"


def homogeneity(terms: OddsTerms, test: str, run: FinishedRun) -> Homogeneity | None:
    """Test that all strata have one odds ratio, by Breslow and Day's test with Tarone's correction.

    The reference is χ² with one degree of freedom fewer than the strata that have no empty margin.
    One such stratum gives None. So do strata that are too sparse for χ², with a note on `test`.
    """
    # The sites add up the number of strata in fixed point, like the other terms.
    dof = round(terms.strata) - 1
    if dof < 1:
        return None
    if terms.sparseness > sparse_strata.most_sparseness(dof):
        run.warn(_SPARSE_FOR_HOMOGENEITY(test=test))
        return None
    pvalue = float(scipy.special.chdtrc(dof, terms.homogeneity))
    return Homogeneity(statistic=terms.homogeneity, pvalue=pvalue, dof=dof)


def _variables(question: Question, table: Table) -> list[Variable]:
    """Return x and y. An array has no variables, so its positions stand in for levels."""
    if table:
        return [question.variables[axis] for axis in table[-2:]]
    sizes = question.shape_of(table)[-2:]
    return [Variable(name, tuple(range(size))) for name, size in zip("xy", sizes, strict=True)]


def _chosen_index(
    run: FinishedRun, setting: str, level: object, variable: Variable, totals: Counts, default: int
) -> int | None:
    """Find the `level` that a setting names, or else the `default` among those with records."""
    filled = np.flatnonzero(totals)
    if len(filled) < 2:
        return None
    index = int(filled[default]) if level is None else _index_of(variable, level)
    if not totals[index]:
        run.warn(_NO_REFERENCE(column=variable.name, level=str(level), setting=setting))
        return None
    return index


def _index_of(variable: Variable, level: object) -> int:
    keys = list(map(variable.key, variable.labels))
    if variable.key(level) not in keys:
        raise InputError(
            f"{variable.name!r} has no level {str(level)!r}. "
            f"{suggestion(str(level), variable.labels)}"
        )
    return keys.index(variable.key(level))
