"""Tests on data that are all in this process, with real masking between the virtual clients.

`chi2_contingency`, `chisquare`, `compare_sites` and `screen` take each client's counts.
`run_study`, `table1`, `regress` and `survival` take records. All run the whole protocol, so a
result's `disclosure` says what a real server would have learned. The caller still holds all the
data: to keep them apart, run the sites in a federation or as Flower nodes.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.callers import Caller, errors_worded_for
from fedchi2_flwr.engine.finishing import finished, of_local_data, open_ledger
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower.in_process import check_count, leaving_at_last_upload, run_sources
from fedchi2_flwr.keywords import (
    CompareKeywords,
    ContingencyKeywords,
    FitKeywords,
    RecordKeywords,
    ScreenKeywords,
    StudyKeywords,
)
from fedchi2_flwr.results.kinds import (
    AnyResult,
    BatchResult,
    Chi2Result,
    RegressionResult,
    SurvivalResult,
    Table1Result,
)
from fedchi2_flwr.simulation.client_arrays import checked_arrays
from fedchi2_flwr.simulation.held import HeldSites
from fedchi2_flwr.simulation.preparation import (
    check_sites,
    with_default_columns,
    with_ordered_levels,
)
from fedchi2_flwr.site.counting import ArraySource, RecordSource, wanted_by
from fedchi2_flwr.study.raw_settings import RawSettings

Sites = Iterable[object] | os.PathLike[str]


def chi2_contingency(
    tables: Iterable[ArrayLike],
    method: str = "auto",
    encoding_size: int = 1024,
    correction: bool = True,
    pvalue: str = "auto",
    dropped: Iterable[int] = (),
    epsilon: float | None = None,
    delta: float = 1e-6,
    seed: int | None = None,
    **settings: Unpack[ContingencyKeywords],
) -> Chi2Result:
    """Test independence in the sum of the clients' tables, without pooling them.

    Pearson's statistic [1]_ is Σ (observed - expected)² / expected, where a cell's expected count
    is its row total times its column total, over the number of records. The p-value assumes
    independent records. Where the expected counts are too small for χ², it is simulated.

    Parameters
    ----------
    tables : iterable of array_like
        One 2-D array of counts per client, all of one shape. At least three.
    method : {"auto", "exact", "sketch", "table", "paper"}, default "auto"
        "exact" equals SciPy and shows the server the marginals and the statistic. "sketch"
        estimates it from a short upload. "table" shows the server the pooled table. "paper" is
        Algorithm 2 of [2]_, with its faults. "auto" is "exact", or "sketch" for a table too
        large for `upload_budget`.
    encoding_size : int, default 1024
        How many numbers "sketch" and "paper" upload.
    correction : bool, default True
        Apply Yates' correction at one degree of freedom, as SciPy and R do.
    pvalue : {"auto", "asymptotic", "monte-carlo"}, default "auto"
        "auto" simulates when an expected count is below 1, or over a fifth are below 5.
    dropped : iterable of int
        Indices of clients that vanish before their last upload.
    epsilon : float, optional
        Protect each record by (ε, δ)-differential privacy. Smaller is more private.
    delta : float, default 1e-6
        The δ that goes with `epsilon`.
    seed : int, optional
        Fixes the sketch and the simulation. Keys, masks and noise never depend on it.
    **settings
        Any other setting in `docs/reference.md`, such as `stratify_by_site` or `resolution`.

    Returns
    -------
    Chi2Result
        With `statistic`, `pvalue`, `dof`, the `warnings`, and who learned what in `disclosure`.

    Raises
    ------
    InputError
        If the counts are not whole and non-negative, the shapes differ, or a setting is wrong.
    ProtocolError
        If the run loses too many of its keepers.

    See Also
    --------
    run_study : The same test on records, in files or DataFrames.
    screen : Many tables at once, with adjusted p-values.
    scipy.stats.chi2_contingency : The test on a table that is already pooled.

    References
    ----------
    .. [1] Pearson, "On the Criterion that a Given System of Deviations from the Probable in the
       Case of a Correlated System of Variables is Such that it Can be Reasonably Supposed to have
       Arisen from Random Sampling".
    .. [2] Wang, Pang, Wang and Song, "Fed-χ²: Secure Federated Correlation Test".

    Examples
    --------
    Three hospitals each count treatment (rows) by outcome (columns). The pooled table is
    [[20, 10], [10, 20]].

    >>> from fedchi2_flwr import chi2_contingency
    >>> tables = [[[8, 3], [4, 7]], [[7, 4], [2, 6]], [[5, 3], [4, 7]]]
    >>> result = chi2_contingency(tables)
    >>> round(result.statistic, 4), round(result.pvalue, 4), result.dof
    (5.4, 0.0201, 1)

    Every cell is 5 from its expected count of 15. Without Yates' correction, that gives 4 · 25/15.

    >>> round(chi2_contingency(tables, correction=False).statistic, 4)
    6.6667
    """
    keywords = {
        "method": method,
        "encoding_size": encoding_size,
        "correction": correction,
        "pvalue": pvalue,
        "epsilon": epsilon,
        "delta": delta,
        "seed": seed,
    }
    return cast(Chi2Result, _run_arrays(tables, 2, dropped, {**settings, **keywords}))


@overload
def chisquare(
    counts: Iterable[ArrayLike],
    expected: Sequence[float] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[FitKeywords],
) -> Chi2Result: ...
@overload
def chisquare(
    counts: Iterable[ArrayLike],
    expected: ArrayLike | Mapping[str, ArrayLike],
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[FitKeywords],
) -> Chi2Result | BatchResult: ...
def chisquare(
    counts: Iterable[ArrayLike],
    expected: ArrayLike | Mapping[str, ArrayLike] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[FitKeywords],
) -> Chi2Result | BatchResult:
    """Test whether the sum of the clients' histograms follows a distribution, without pooling them.

    With N records, counts v and expected shares π, the statistic is Σ (v - Nπ)² / (Nπ). It has
    one degree of freedom fewer than there are levels. The p-value assumes independent records, and
    shares that were not fitted to these counts.

    Parameters
    ----------
    counts : iterable of array_like
        One 1-D array of counts per client. At least three.
    expected : array_like or mapping, optional
        Positive counts or shares, one per level; uniform by default. For many distributions at
        once, pass a 2-D array or a dict by name.
    dropped : iterable of int
        Indices of clients that vanish before their upload.
    **settings
        Any other setting in `docs/reference.md`. The methods are "exact" and "table".

    Returns
    -------
    Chi2Result or BatchResult
        A `BatchResult` if there are several distributions.

    Raises
    ------
    InputError
        If the counts or a setting are wrong, or `expected` has another length than the counts.
    ProtocolError
        If the run loses too many of its keepers.

    See Also
    --------
    chi2_contingency : Pearson's test of independence, with the source of both tests.
    scipy.stats.chisquare : The test on a histogram that is already pooled.

    Examples
    --------
    The pooled counts are 30, 50 and 20, where 25, 50 and 25 are expected.

    >>> from fedchi2_flwr import chisquare
    >>> result = chisquare([[10, 20, 5], [10, 20, 5], [10, 10, 10]], [0.25, 0.5, 0.25])
    >>> round(result.statistic, 3), result.dof
    (2.0, 2)
    """
    keywords = {**settings, "analysis": "fit", "expected": {} if expected is None else expected}
    return cast(Chi2Result | BatchResult, _run_arrays(counts, 1, dropped, keywords))


def compare_sites(
    class_counts: Iterable[ArrayLike],
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[CompareKeywords],
) -> Chi2Result:
    """Test whether the sites differ in their class shares, without showing any site's histogram.

    With pooled class shares P, a site with n records and counts v adds Σ (v - nP)² / (nP). The
    sum over the sites is Pearson's statistic of site × class, without Yates' correction.

    Parameters
    ----------
    class_counts : iterable of array_like
        One 1-D array of counts per client. At least three.
    dropped : iterable of int
        Indices of clients that vanish before their last upload.
    **settings
        Any other setting in `docs/reference.md`, such as `resolution`.

    Returns
    -------
    Chi2Result
        Its `marginals` hold the pooled class totals.

    Raises
    ------
    InputError
        If the counts or a setting are wrong, or fewer than two sites or classes have records.

    See Also
    --------
    chi2_contingency : Pearson's test of independence, with its source.

    Examples
    --------
    The pooled shares are one half each, so the three sites add 10, 0 and 10.

    >>> from fedchi2_flwr import compare_sites
    >>> round(compare_sites([[30, 10], [20, 20], [10, 30]]).statistic, 3)
    20.0
    """
    keywords = {**settings, "analysis": "heterogeneity"}
    return cast(Chi2Result, _run_arrays(class_counts, 1, dropped, keywords))


def screen(
    stacks: Iterable[ArrayLike], *, dropped: Iterable[int] = (), **settings: Unpack[ScreenKeywords]
) -> BatchResult:
    """Test many tables of one shape in the exchanges of one, and adjust the p-values.

    Each table gets the test of `chi2_contingency`. Of m p-values, the i-th smallest is multiplied
    by m / i under Benjamini and Hochberg's rule [1]_, and by m - i + 1 under Holm's [2]_. The
    products are then made monotone. The first rule controls the false discovery rate of independent
    or positively dependent tests, and the second the chance of any false rejection.

    Parameters
    ----------
    stacks : iterable of array_like
        One 3-D array per client: tables, rows, columns.
    dropped : iterable of int
        Indices of clients that vanish before their last upload.
    **settings
        `adjust` ("bh" or "holm"), `alpha`, and any other setting in `docs/reference.md`.

    Returns
    -------
    BatchResult
        Its `tests` have each table's `pvalue`, `pvalue_adjusted` and `rejected`.

    Raises
    ------
    InputError
        If the counts or a setting are wrong, or no table has two rows and two columns.
    ProtocolError
        If the run loses too many of its keepers.

    See Also
    --------
    run_study : With `analysis="screen"`, screens the columns of files or DataFrames.

    References
    ----------
    .. [1] Benjamini and Hochberg, "Controlling the False Discovery Rate: A Practical and Powerful
       Approach to Multiple Testing".
    .. [2] Holm, "A Simple Sequentially Rejective Multiple Test Procedure".

    Examples
    --------
    Each client has two tables, of which only the second shows an association.

    >>> from fedchi2_flwr import screen
    >>> stack = [[[10, 10], [10, 10]], [[18, 2], [3, 17]]]
    >>> [test.rejected for test in screen([stack, stack, stack]).tests]
    [False, True]
    """
    return cast(BatchResult, _run_arrays(stacks, 3, dropped, {**settings, "analysis": "screen"}))


@overload
def run_study(
    sites: Sites,
    study: None = None,
    *,
    dropped: Iterable[int] = (),
    analysis: Literal["test", "heterogeneity"] = ...,
    **settings: Unpack[RecordKeywords],
) -> Chi2Result: ...
@overload
def run_study(
    sites: Sites,
    study: None = None,
    *,
    dropped: Iterable[int] = (),
    analysis: Literal["screen", "select"],
    **settings: Unpack[RecordKeywords],
) -> BatchResult: ...
@overload
def run_study(
    sites: Sites,
    study: str | os.PathLike[str] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[StudyKeywords],
) -> AnyResult: ...
@errors_worded_for(Caller.PYTHON)
def run_study(
    sites: Sites,
    study: str | os.PathLike[str] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[StudyKeywords],
) -> AnyResult:
    """Run a study on each site's records, in this process and with real masking.

    `docs/internals/statistics.md` gives each analysis's formula.

    Parameters
    ----------
    sites : iterable, mapping, path or DataFrame
        For each site a path, a pandas or Polars DataFrame, or a dict of columns: in a list, or in
        a dict by the sites' names. With `site_column`, one such source with all sites' records.
    study : str or path, optional
        A study file. Keywords win over it.
    dropped : iterable of int
        Indices of sites that vanish before their last upload.
    **settings
        `x` and `y`, and any other setting in `docs/reference.md`, also those for reading files.
        `files` gives those for one source alone, as in `{"east.csv": {"decimal": ","}}`.

    Returns
    -------
    Chi2Result, BatchResult, Table1Result, RegressionResult, SurvivalResult or StudyResult
        For one test, a batch, a Table 1, a model, and a study with several `analyses`.

    Raises
    ------
    InputError
        If a setting is wrong, or a site's data cannot be read or do not fit the declared levels.
    ProtocolError
        If the run loses too many of its keepers.

    See Also
    --------
    table1 : Describe many columns by group.
    regress : Adjust the effects of columns for each other.
    survival : Compare the times to an event.
    chi2_contingency : The test of independence on ready counts.

    Examples
    --------
    >>> from fedchi2_flwr import run_study
    >>> site = {"smokes": ["yes", "no"] * 20, "coughs": ["yes", "no", "no", "no"] * 10}
    >>> result = run_study([site, site, site], x="smokes", y="coughs")
    >>> result.n, result.dof, result.pvalue < 0.001
    (120, 1, True)

    Sites can have names, and `analysis` chooses another kind of test.

    >>> sites = {"North": site, "East": site, "West": site}
    >>> result = run_study(sites, analysis="heterogeneity", x="smokes")
    >>> result.sites, round(result.pvalue, 2)
    (('North', 'East', 'West'), 1.0)
    """
    progress = settings.pop("progress", None)
    fleet = settings.pop("fleet", None)
    given = RawSettings(study, settings)
    held = HeldSites.of(sites, given)
    parsed, notes = with_default_columns(
        study_from(given), lambda wanted: held.read(wanted)[1], held.site_column
    )
    # A ledger that cannot be used must stop the study before it runs.
    open_ledger(parsed)

    names, loaded = held.read(wanted_by(parsed.planned().plan.question))
    parsed = with_ordered_levels(parsed, loaded)
    notes += check_sites(loaded, parsed)

    sources = [RecordSource.holding(records) for records in loaded]
    leaving = leaving_at_last_upload(dropped)
    result = run_sources(parsed.without_ledger(), sources, leaving, progress, fleet=fleet)
    return finished(of_local_data(result, names, held.reading, held.files), parsed, notes)


def table1(
    sites: Sites,
    study: str | os.PathLike[str] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[RecordKeywords],
) -> Table1Result:
    """Describe columns by group, as in a paper's Table 1, in the exchanges of one test.

    Categories get n (%) and Pearson's test, and numbers get mean (SD) and Welch's test [1]_. Both
    get a standardised difference [2]_. Columns under `medians` get median [Q1, Q3] and Wilcoxon's
    or the Kruskal–Wallis test instead, which takes five more sums for all of them together.

    Unless you set `min_cell`, each pooled table is checked on its own, and its cells and totals
    from 1 to 4 are withheld. Such a count can still show, for example by comparing two tables.
    `docs/privacy.md` lists the known ways.

    With `epsilon`, every number is noisy instead, and the tests allow for that. One budget covers
    the table. Each column then needs declared levels, or a `range` that clips or leaves out.

    Parameters
    ----------
    sites : iterable, mapping, path or DataFrame
        Each site's records, as for `run_study`.
    study : str or path, optional
        A study file. Keywords win over it.
    dropped : iterable of int
        Indices of sites that vanish before their last upload.
    **settings
        `y`, the column of the groups, if any; `columns`; `numeric`, those of them that get a mean;
        `medians`; and any other setting in `docs/reference.md`, such as `adjust` or `where`.

    Returns
    -------
    Table1Result
        It prints as the table, and has `to_markdown` and `to_frame`.

    Raises
    ------
    InputError
        If a setting is wrong, or a site's data cannot be read or do not fit the study.
    ProtocolError
        If the run loses too many of its keepers.

    See Also
    --------
    run_study : Any analysis of records, or several at once.

    References
    ----------
    .. [1] Welch, "On the Comparison of Several Mean Values: An Alternative Approach".
    .. [2] Yang and Dalton, "A Unified Approach to Measuring the Effect Size between Two Groups
       Using SAS".

    Examples
    --------
    >>> from fedchi2_flwr import table1
    >>> site = {"arm": ["A", "B"] * 10, "age": [50, 61, 58, 70, 44] * 4}
    >>> result = table1([site, site, site], y="arm", columns=["age"], numeric=["age"])
    >>> result.rows[0].mean  # in arms A and B
    (56.6, 56.6)
    """
    result = run_study(sites, study, dropped=dropped, analysis="table1", **settings)
    if not isinstance(result, Table1Result):
        raise InputError("the study holds several Tables 1; run it with run_study")
    return result


def regress(
    sites: Sites,
    study: str | os.PathLike[str] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[RecordKeywords],
) -> RegressionResult:
    """Fit a logistic, Poisson or linear model to all sites' records, without pooling them.

    The fit is by Newton's method. Each step is solved under seal, so nobody sees a score or an
    information matrix. The estimates lie within 0.01 standard errors of those on the pooled
    records. Intervals and p-values are Wald's, and assume independent records.

    Parameters
    ----------
    sites : iterable, mapping, path or DataFrame
        Each site's records, as for `run_study`.
    study : str or path, optional
        A study file. Keywords win over it.
    dropped : iterable of int
        Indices of sites that vanish before their first sum for the model.
    **settings
        `y`, the outcome; `columns`; `numeric`, those of them that get a slope; `family`,
        `interaction`, `exposure`, `robust`, `stratify_by_site`, `reference`, `outcome`, and any
        other setting in `docs/reference.md`. `docs/reference/regression.md` explains them.

    Returns
    -------
    RegressionResult
        Its `coefficients` are on the scale of the link. It prints as a table of ratios or
        differences, and has `to_markdown` and `to_frame`.

    Raises
    ------
    InputError
        If a setting is wrong, a site's data do not fit the study, or the model cannot be fitted.
    ProtocolError
        If the run loses a site after the model's first sum.

    See Also
    --------
    run_study : Several models, or a model and other analyses, at once.

    Examples
    --------
    The odds of a cough are 3 to 1 among smokers, and 1 to 3 among the others. So the odds ratio
    is 9.

    >>> import math
    >>> from fedchi2_flwr import regress
    >>> site = {"smokes": ["yes"] * 20 + ["no"] * 20, "coughs": [1, 1, 1, 0] * 5 + [1, 0, 0, 0] * 5}
    >>> result = regress([site, site, site], y="coughs", columns=["smokes"])
    >>> intercept, smokes = result.coefficients
    >>> smokes.level, round(math.exp(smokes.estimate), 1)
    ('yes', 9.0)
    """
    result = run_study(sites, study, dropped=dropped, analysis="regression", **settings)
    if not isinstance(result, RegressionResult):
        raise InputError("the study holds several models; run it with run_study")
    return result


def survival(
    sites: Sites,
    study: str | os.PathLike[str] | None = None,
    *,
    dropped: Iterable[int] = (),
    **settings: Unpack[RecordKeywords],
) -> SurvivalResult:
    """Give Kaplan–Meier curves and the log-rank test of all sites' records, without pooling them.

    The events and censorings at each time stay under seal, and the curves are opened only at
    `times`. With `columns`, Cox's model is fitted too, within sites. All of it assumes independent
    records, and censoring that is unrelated to the risk.

    Parameters
    ----------
    sites : iterable, mapping, path or DataFrame
        Each site's records, as for `run_study`.
    study : str or path, optional
        A study file. Keywords win over it.
    dropped : iterable of int
        Indices of sites that vanish before their first sum for the curves.
    **settings
        `time`; `y`, whose last level or `outcome` is the event; `x`, the groups, if any; `times`,
        `stratify_by_site`, the model's `columns` and `numeric`, and any other setting in
        `docs/reference.md`. `docs/reference/survival.md` explains them.

    Returns
    -------
    SurvivalResult
        It has `curves`, the test's `statistic` and `pvalue`, and the model's `coefficients`. Its
        report draws the curves.

    Raises
    ------
    InputError
        If a setting is wrong, a site's data do not fit the study, or there are neither curves nor
        a model.
    ProtocolError
        If the run loses a site after its first sum for the curves.

    See Also
    --------
    run_study : Survival and other analyses at once.

    Examples
    --------
    A quarter die on day 1, and a quarter leave the study on day 2. On day 3 half of the rest die,
    so 3/4 × 1/2 survive it.

    >>> from fedchi2_flwr import survival
    >>> site = {"days": [1, 2, 3, 4], "died": [1, 0, 1, 0]}
    >>> (curve,) = survival([site, site, site], time="days", y="died", times=[1, 3]).curves
    >>> curve.survival, curve.at_risk, curve.median
    ((0.75, 0.375), (12, 6), 3.0)
    """
    result = run_study(sites, study, dropped=dropped, analysis="survival", **settings)
    if not isinstance(result, SurvivalResult):
        raise InputError("the study holds several analyses of survival; run it with run_study")
    return result


def run_counts(
    suppliers: Sequence[Callable[[], object]],
    shape: tuple[int, ...],
    dropped: Iterable[int],
    settings: Mapping[str, Any],
) -> AnyResult:
    """Run a study on arrays that each client makes when it is asked.

    Each of the `suppliers` returns one client's counts in the given `shape`. So the clients' arrays
    need not all be in memory at once.
    """
    keywords = {**settings, "shape": shape, "clients": len(suppliers)}
    path = keywords.pop("study", None)
    progress = keywords.pop("progress", None)
    fleet = keywords.pop("fleet", None)
    study = study_from(RawSettings(path, keywords))
    sources = [ArraySource(supplier) for supplier in suppliers]
    return run_sources(study, sources, leaving_at_last_upload(dropped), progress, fleet=fleet)


def _run_arrays(
    arrays: Iterable[ArrayLike], dimensions: int, dropped: Iterable[int], settings: dict[str, Any]
) -> AnyResult:
    checked = checked_arrays(arrays, dimensions)
    check_count(len(checked))
    suppliers = [partial(np.asarray, array) for array in checked]
    return run_counts(suppliers, checked[0].shape, dropped, settings)
