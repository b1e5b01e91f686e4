"""Settings that several analyses take.

Each is declared once, so that it has one type and one help text wherever it appears. An analysis
takes one by declaring a field, such as `x: X = None`. The field's name is the setting's name.
`Measuring` and `PValues` are groups, whose fields become settings of any analysis that has one.
"""

from typing import Annotated, Literal

from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.releases.protections.noisy.noisy_projection import Clip
from fedchi2_flwr.releases.summands.sketching import KnownMarginals
from fedchi2_flwr.study import study_wide
from fedchi2_flwr.study.labels import is_number
from fedchi2_flwr.study.settings import Section, Setting, Settings
from fedchi2_flwr.study.variables import Value, Variable

# A column with more different numbers is taken for a measurement, and not used value by value.
_MOST_NUMBERS_AS_LEVELS = 15

X = Annotated[
    str | None,
    Setting(Section.COUNTING, "The first column, or the only one. For survival, the groups."),
]
Y = Annotated[
    str | None,
    Setting(
        Section.COUNTING,
        "The second column. In a batch, the label to test each column against. In a model, "
        "the outcome. In a Table 1, the groups, if any. For survival, the event.",
    ),
]
Columns = Annotated[
    tuple[str, ...],
    Setting(
        Section.COUNTING,
        "The columns of a batch, a Table 1 or a model. On the command line, separate them by "
        "commas, and put a name that has one in double quotes.",
        default="all that can be tested, for local files; none for a model",
    ),
]
Numeric = Annotated[
    tuple[str, ...],
    Setting(
        Section.COUNTING,
        "The columns of numbers, which get a mean and SD in a Table 1, and a slope in a model. On "
        "the command line, separate them by commas.",
    ),
]
ReferenceLevel = Annotated[
    Value | dict[str, Value] | None,
    Setting(
        Section.METHOD,
        "The level of x that the others are compared with. For a model, COLUMN=LEVEL, once for "
        "each column.",
        default="the first",
        option=str,
        keyword="str | float | Sequence[str] | Mapping[str, str | float] | None",
        stray="ignored",
    ),
]
Outcome = Annotated[
    Value | None,
    Setting(
        Section.METHOD,
        "The level of y that is the event. All others count as its absence.",
        default="the last",
        option=str,
        keyword="str | float | None",
        stray="ignored",
    ),
]
StrataColumns = Annotated[
    tuple[str, ...],
    Setting(
        Section.METHOD,
        "Test within the levels of this column (Cochran–Mantel–Haenszel).",
        keyword="str | Sequence[str]",
    ),
]
BySite = Annotated[
    bool,
    Setting(
        Section.METHOD,
        "Test within the sites (Cochran–Mantel–Haenszel, or log-rank), or in a model give each an "
        "intercept.",
    ),
]
Effects = Annotated[
    bool,
    Setting(
        Section.METHOD,
        "For 2×2 tables stratified by site, or under min_cell by columns, take longer for the odds "
        "ratio's interval and the Breslow–Day test.",
        stray="ignored",
    ),
]
Confidence = Annotated[
    study_wide.Fraction,
    Setting(Section.METHOD, "The confidence of every interval, and for `error`.", stray="ignored"),
]
Shape = Annotated[
    tuple[Annotated[int, Meta(ge=1)], ...] | None,
    Setting(
        Section.COUNTING,
        "The shape of the sites' arrays, in place of columns.",
        option=False,
        in_run_config=False,
        stray="ignored",
    ),
]
Method = Annotated[
    Literal["auto", "exact", "sketch", "table", "paper"],
    Setting(
        Section.METHOD,
        "What the server learns. 'auto' is 'exact' within the upload budget, and 'sketch' above.",
    ),
]
ResolutionSetting = Annotated[
    study_wide.Resolution,
    Setting(
        Section.METHOD,
        "The most that the keepers' rounding moves a sealed statistic: 1e-9 to 1.",
        stray="ignored",
    ),
]
PValue = Annotated[
    Literal["auto", "asymptotic", "monte-carlo"],
    Setting(
        Section.METHOD,
        "'auto' simulates the p-value where expected counts are small.",
        stray="ignored",
    ),
]
Correction = Annotated[
    bool,
    Setting(
        Section.METHOD,
        "Yates' correction for 2×2 tables, and the continuity correction of Wilcoxon's test.",
        stray="ignored",
    ),
]
Adjust = Annotated[
    Literal["bh", "holm"] | None,
    Setting(
        Section.ERROR_RATE,
        "Adjust p-values for their number, by Benjamini and Hochberg's rule or by Holm's.",
        default="bh for a batch, and none for a Table 1",
        stray="ignored",
    ),
]
Marginals = Annotated[
    KnownMarginals | None,
    Setting(
        Section.METHOD,
        "Known pooled row totals and column totals, with which 'sketch' and 'paper' skip a round.",
        option=False,
        in_run_config=False,
        keyword="tuple[ArrayLike, ArrayLike] | None",
    ),
]


class Measuring(Settings, frozen=True):
    """How the statistic of a two-way table is computed."""

    method: Method = "auto"
    upload_budget: Annotated[
        int,
        Meta(ge=1),
        Setting(
            Section.METHOD,
            "Bytes per site and table past which 'auto' sketches. The default is about 250×250.",
            stray="ignored",
        ),
    ] = 1_000_000
    encoding_size: Annotated[
        int,
        Meta(ge=1, le=limits.MAX_ENCODING_SIZE),
        Setting(
            Section.METHOD,
            "How many numbers a site uploads for 'sketch' and 'paper'.",
            stray="ignored",
        ),
    ] = limits.DEFAULT_ENCODING_SIZE
    error: Annotated[
        study_wide.Fraction | None,
        Setting(
            Section.METHOD,
            "Derive the encoding size from this relative error instead.",
            stray="ignored",
        ),
    ] = None
    confidence: Confidence = 0.95
    resolution: ResolutionSetting = study_wide.DEFAULT_RESOLUTION
    clip: Annotated[
        Clip | None,
        Setting(
            Section.PROTECTION,
            "The norm to which 'paper' clips under epsilon.",
            default="2·√(cells / clients)",
            option=False,
            in_run_config=False,
            stray="ignored",
        ),
    ] = None


class PValues(Settings, frozen=True):
    """How a p-value is found."""

    correction: Correction = True
    pvalue: PValue = "auto"
    simulations: Annotated[
        Annotated[int, Meta(ge=99, le=10**7)] | None,
        Setting(
            Section.METHOD,
            "The most tables to draw for a simulated p-value.",
            default="up to 19,999; in a batch, up to 1,999,999",
            stray="ignored",
        ),
    ] = None


def refuse_numbers_as_levels(variable: Variable, remedy: str = "list it under `numeric`") -> None:
    """Refuse levels that were found in the data, if they look like those of a measurement."""
    if sum(map(is_number, variable.labels)) > _MOST_NUMBERS_AS_LEVELS:
        raise InputError(
            f"{variable.name!r} has {variable.size} different numbers; {remedy}, cut it at edges, "
            "or declare its levels"
        )
