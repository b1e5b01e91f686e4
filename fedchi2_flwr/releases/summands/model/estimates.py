"""What comes of a model's program: a fit, or the reason why there is none."""

from enum import Enum
from typing import NamedTuple

from fedchi2_flwr.releases.composition import Decoded
from fedchi2_flwr.releases.summands.model.specification import Term


class DesignColumn(NamedTuple):
    """One column of the design matrix: the product of one factor for each variable of its term.

    A factor is the indicator of a level or, where the level is None, the variable's number. The
    intercept has no variable.
    """

    term: Term
    levels: tuple[int | None, ...]


class ColumnEstimate(NamedTuple):
    """A coefficient and its standard error, on the scale of the link and in the data's units."""

    column: DesignColumn
    estimate: float
    se: float


class TermStatistic(NamedTuple):
    """The χ² statistic for all `dof` coefficients of a term. It is None if there can be none."""

    term: Term
    statistic: float | None
    dof: int


class CountBounds(NamedTuple):
    """The least and the most that a model's hidden counts can be.

    Only an outcome with levels has bounds on its `events`.
    """

    n: tuple[int, int]
    events: tuple[int, int] | None


class FittedModel(Decoded, frozen=True, kw_only=True):
    """A model that converged.

    Attributes
    ----------
    n, left_out
        The records used, and those of the subgroup that lack a value. The second is None if it was
        not asked for, or is a small count.
    events
        The sum of the outcome, unless the model is linear.
    bounds
        If the model is close to another analysis, as `close_counts` explains. Then `n`, `events`
        and `residual_dof` are only near the truth.
    sites
        If each site has its own intercept, how many have records.
    is_binary
        Whether the outcome is yes or no: it has levels, or is a Poisson count that never exceeds 1.
    is_robust
        Whether the errors are the sandwich's: HC0, or HC1 in a linear model. A Poisson model of a
        binary outcome without an exposure always has them, since its own errors are too wide.
    thin_terms
        With robust errors, the terms with a coefficient that rests on too few records for those.
    is_too_skewed
        For a linear model's robust errors, whether the residuals are too skewed for those.
    is_overdispersed
        For Poisson counts without robust errors, whether they vary more than the errors assume.
    rests_on_small_sites
        Whether some column's information comes mostly from sites with under ten records.
    estimates
        The intercept first, unless the sites have their own.
    references
        The reference level of each categorical column, by its place.
    without_records
        The columns that have no coefficient, because no record that bears on the fit is in them.
    tests
        One for each term with several coefficients.
    hazards_tests
        In Cox's model, the test of proportional hazards for each term, and last for all of them.
    residual_dof, residual_sd
        The records less all coefficients and intercepts, and a linear model's residual SD.
    steps
        How many of Newton's steps were opened.
    """

    n: int
    left_out: int | None
    events: int | None
    bounds: CountBounds | None
    sites: int | None
    is_binary: bool
    is_robust: bool
    thin_terms: tuple[Term, ...]
    is_too_skewed: bool
    is_overdispersed: bool
    rests_on_small_sites: bool
    estimates: tuple[ColumnEstimate, ...]
    references: dict[int, int]
    without_records: tuple[DesignColumn, ...]
    tests: tuple[TermStatistic, ...]
    hazards_tests: tuple[TermStatistic, ...]
    residual_dof: int
    residual_sd: float | None
    steps: int


class Obstruction(Enum):
    """Why a model has no estimates. The first four and the last two arise only under `min_cell`."""

    # There are only a few records, or only a few with the event or without it.
    SMALL_OUTCOME = 1
    # The terms' tables against the outcome have a small count.
    SMALL_COUNTS = 2
    # A coefficient of the terms rests on a few records. Without terms, the model fits one record
    # by itself.
    FEW_RECORDS = 3
    # Nearly all of a linear model's residual variance comes from a few records.
    FEW_RESIDUALS = 4
    # There are none, or no more than there are coefficients and intercepts.
    TOO_FEW_RECORDS = 5
    TOO_MANY_RECORDS = 6
    # The outcome never varies, or with `by_site` never within a site. Cox's model has no event.
    CONSTANT_OUTCOME = 7
    # The terms never vary, or with `by_site` never within a site, or by less than about 10^-12.
    CONSTANT_COLUMN = 8
    # The reference level that the analyst named for the terms has no records.
    EMPTY_REFERENCE = 9
    # The terms' columns follow from each other.
    COLLINEAR = 10
    # The terms tell some records' outcome for certain, so an estimate is infinite. Under
    # `min_cell` it is enough that they do for all but a few records.
    SEPARATION = 11
    # A linear model's columns give the outcome exactly.
    EXACT_FIT = 12
    NO_CONVERGENCE = 13
    # Some site's number of records changed between two steps.
    RECORDS_CHANGED = 14
    # With `by_site`, the terms vary at one site only, but for a few records.
    FEW_SITES = 15
    # The model is saturated, and its table would give a small count beside another analysis.
    CLOSE_ANALYSIS = 16


class UnfittedModel(Decoded, frozen=True):
    """A model without estimates, and the terms at fault if they are known."""

    obstruction: Obstruction
    terms: tuple[Term, ...] = ()


class ObstructedError(Exception):
    """Ends a model's program from within. It never leaves the program."""

    def __init__(self, obstruction: Obstruction, *terms: Term) -> None:
        super().__init__(obstruction.name)
        self.outcome = UnfittedModel(obstruction, tuple(dict.fromkeys(filter(None, terms))))
