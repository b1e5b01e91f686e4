"""The types of the public functions' keywords. `make generated` writes this file."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike


class ParticipationKeywords(TypedDict, total=False):
    """The settings of who takes part."""

    clients: int | None
    participants: Sequence[str]
    min_clients: int
    max_dropout: float
    colluding: float
    keepers: Sequence[int]
    allow_refusals: bool
    timeout: float
    unsafe_sharing: Sequence[int] | None


class ReadingKeywords(TypedDict, total=False):
    """The settings of how a file is read."""

    weight: str | None
    separator: str | None
    encoding: str | None
    decimal: Literal[".", ","] | None
    sheet: str | None
    header_row: int | None
    pad_rows: bool
    skip_rows: int | None
    totals: Sequence[str]
    fill_down: Sequence[str]
    hidden_rows: Literal["count", "skip"] | None
    value_labels: bool
    mapping: str | PathLike[str] | None
    confirm: Sequence[str]


class AnalysisKeywords(TypedDict, total=False):
    """The settings of one analysis."""

    x: str | None
    y: str | None
    shape: Sequence[int] | None
    method: Literal["auto", "exact", "sketch", "table", "paper"]
    upload_budget: int
    encoding_size: int
    error: float | None
    confidence: float
    resolution: float
    clip: float | None
    marginals: tuple[ArrayLike, ArrayLike] | None
    correction: bool
    pvalue: Literal["auto", "asymptotic", "monte-carlo"]
    simulations: int | None
    reference: str | float | Sequence[str] | Mapping[str, str | float] | None
    outcome: str | float | None
    strata: str | Sequence[str]
    effects: bool
    stratify_by_site: bool
    trend: bool
    columns: Sequence[str]
    numeric: Sequence[str]
    medians: Sequence[str]
    adjust: Literal["bh", "holm"] | None
    family: Literal["logistic", "poisson", "linear"]
    interaction: str | Sequence[str]
    exposure: str | None
    robust: bool
    time: str | None
    times: ArrayLike
    text: str | None
    vocabulary: Sequence[str] | PathLike[str]
    same_totals: bool
    k: int | None
    expected: ArrayLike | Mapping[str, ArrayLike]
    variables: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    missing: Sequence[str]
    where: str | Sequence[str]
    drop_undeclared: bool
    max_levels: int
    checks: bool
    epsilon: float | None
    delta: float
    min_cell: int | None
    alpha: float
    ledger: str | PathLike[str] | None
    clients: int | None
    participants: Sequence[str]
    min_clients: int
    max_dropout: float
    colluding: float
    keepers: Sequence[int]
    allow_refusals: bool
    timeout: float
    unsafe_sharing: Sequence[int] | None
    seed: int | None


class StrategyKeywords(AnalysisKeywords, total=False):
    """The settings of a study that a Flower strategy runs."""

    analysis: Literal[
        "test", "table1", "regression", "survival", "screen", "select", "fit", "heterogeneity"
    ]
    analyses: Sequence[Mapping[str, Any]]


class RecordKeywords(ReadingKeywords, total=False):
    """The settings of one analysis of records."""

    x: str | None
    y: str | None
    shape: Sequence[int] | None
    method: Literal["auto", "exact", "sketch", "table", "paper"]
    upload_budget: int
    encoding_size: int
    error: float | None
    confidence: float
    resolution: float
    clip: float | None
    marginals: tuple[ArrayLike, ArrayLike] | None
    correction: bool
    pvalue: Literal["auto", "asymptotic", "monte-carlo"]
    simulations: int | None
    reference: str | float | Sequence[str] | Mapping[str, str | float] | None
    outcome: str | float | None
    strata: str | Sequence[str]
    effects: bool
    stratify_by_site: bool
    trend: bool
    columns: Sequence[str]
    numeric: Sequence[str]
    medians: Sequence[str]
    adjust: Literal["bh", "holm"] | None
    family: Literal["logistic", "poisson", "linear"]
    interaction: str | Sequence[str]
    exposure: str | None
    robust: bool
    time: str | None
    times: ArrayLike
    text: str | None
    vocabulary: Sequence[str] | PathLike[str]
    same_totals: bool
    k: int | None
    expected: ArrayLike | Mapping[str, ArrayLike]
    variables: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    missing: Sequence[str]
    where: str | Sequence[str]
    drop_undeclared: bool
    max_levels: int
    checks: bool
    epsilon: float | None
    delta: float
    min_cell: int | None
    alpha: float
    ledger: str | PathLike[str] | None
    clients: int | None
    participants: Sequence[str]
    min_clients: int
    max_dropout: float
    colluding: float
    keepers: Sequence[int]
    allow_refusals: bool
    timeout: float
    unsafe_sharing: Sequence[int] | None
    seed: int | None
    site_column: str | None
    files: Mapping[str, ReadingKeywords]
    progress: Callable[[Any], None] | None
    fleet: Any


class StudyKeywords(RecordKeywords, total=False):
    """The settings of a study of records."""

    analysis: Literal[
        "test", "table1", "regression", "survival", "screen", "select", "fit", "heterogeneity"
    ]
    analyses: Sequence[Mapping[str, Any]]


class ContingencyKeywords(TypedDict, total=False):
    """The settings of a test on arrays."""

    upload_budget: int
    error: float | None
    confidence: float
    resolution: float
    clip: float | None
    marginals: tuple[ArrayLike, ArrayLike] | None
    simulations: int | None
    reference: str | float | Sequence[str] | Mapping[str, str | float] | None
    outcome: str | float | None
    effects: bool
    stratify_by_site: bool
    trend: bool
    min_cell: int | None
    alpha: float
    ledger: str | PathLike[str] | None
    clients: int | None
    participants: Sequence[str]
    min_clients: int
    max_dropout: float
    colluding: float
    keepers: Sequence[int]
    allow_refusals: bool
    timeout: float
    unsafe_sharing: Sequence[int] | None
    study: str | PathLike[str] | None
    progress: Callable[[Any], None] | None
    fleet: Any


class FitKeywords(TypedDict, total=False):
    """The settings of a fit on arrays."""

    method: Literal["auto", "exact", "sketch", "table", "paper"]
    upload_budget: int
    encoding_size: int
    error: float | None
    confidence: float
    resolution: float
    clip: float | None
    correction: bool
    pvalue: Literal["auto", "asymptotic", "monte-carlo"]
    simulations: int | None
    adjust: Literal["bh", "holm"] | None
    epsilon: float | None
    delta: float
    min_cell: int | None
    alpha: float
    ledger: str | PathLike[str] | None
    clients: int | None
    participants: Sequence[str]
    min_clients: int
    max_dropout: float
    colluding: float
    keepers: Sequence[int]
    allow_refusals: bool
    timeout: float
    unsafe_sharing: Sequence[int] | None
    seed: int | None
    study: str | PathLike[str] | None
    progress: Callable[[Any], None] | None
    fleet: Any


class CompareKeywords(TypedDict, total=False):
    """The settings of a comparison of the sites' arrays."""

    resolution: float
    pvalue: Literal["auto", "asymptotic", "monte-carlo"]
    epsilon: float | None
    delta: float
    min_cell: int | None
    alpha: float
    ledger: str | PathLike[str] | None
    clients: int | None
    participants: Sequence[str]
    min_clients: int
    max_dropout: float
    colluding: float
    keepers: Sequence[int]
    allow_refusals: bool
    timeout: float
    unsafe_sharing: Sequence[int] | None
    seed: int | None
    study: str | PathLike[str] | None
    progress: Callable[[Any], None] | None
    fleet: Any


class ScreenKeywords(TypedDict, total=False):
    """The settings of a screen of arrays."""

    same_totals: bool
    method: Literal["auto", "exact", "sketch", "table", "paper"]
    upload_budget: int
    encoding_size: int
    error: float | None
    confidence: float
    resolution: float
    clip: float | None
    correction: bool
    pvalue: Literal["auto", "asymptotic", "monte-carlo"]
    simulations: int | None
    adjust: Literal["bh", "holm"] | None
    reference: str | float | Sequence[str] | Mapping[str, str | float] | None
    outcome: str | float | None
    effects: bool
    stratify_by_site: bool
    epsilon: float | None
    delta: float
    min_cell: int | None
    alpha: float
    ledger: str | PathLike[str] | None
    clients: int | None
    participants: Sequence[str]
    min_clients: int
    max_dropout: float
    colluding: float
    keepers: Sequence[int]
    allow_refusals: bool
    timeout: float
    unsafe_sharing: Sequence[int] | None
    seed: int | None
    study: str | PathLike[str] | None
    progress: Callable[[Any], None] | None
    fleet: Any
