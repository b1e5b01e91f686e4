"""The settings that hold for a whole study, whatever its analyses.

They come in four groups: what is counted, what protects records, the error rate, and who takes
part. Users write them flat, and `settings.build` sorts them into the groups.
"""

from functools import cached_property
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.secagg.sealing import MAX_KEEPERS, MIN_KEEPERS
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.settings import Section, Setting, Settings
from fedchi2_flwr.study.variables import Variable

# The ranges of settings. A site checks a plan against the same ones when it decodes it.
Fraction = Annotated[float, Meta(gt=0, lt=1)]
Resolution = Annotated[float, Meta(ge=1e-9, le=1)]
Seed = Annotated[int, Meta(ge=0, lt=2**63 - 1)]
Epsilon = Annotated[float, Meta(ge=1e-3, le=1e6)]
Delta = Annotated[float, Meta(ge=1e-30, le=0.1)]
LevelCount = Annotated[int, Meta(ge=2, le=limits.MAX_LEVELS)]
MinCell = Annotated[int, Meta(ge=2, le=limits.MAX_MIN_CELL)]

DEFAULT_RESOLUTION = 1e-4
DEFAULT_COLLUDING = 0.05
# Every study that names no seed sketches alike, so that repeating it yields no new equation.
STANDARD_SEED = 0


class Counting(Settings, frozen=True, dict=True):
    """How a site's values become levels."""

    variables: Annotated[
        tuple[Variable, ...],
        Setting(
            Section.COUNTING,
            "Each column's definition, by name. See [Variables](#variables).",
            option=False,
            in_run_config=False,
            keyword="Mapping[str, Any] | Sequence[Mapping[str, Any]]",
        ),
    ] = ()
    missing: Annotated[
        tuple[str, ...],
        Setting(Section.COUNTING, "Text that marks a missing value, besides empty cells."),
    ] = ()
    where: Annotated[
        tuple[str, ...],
        Setting(
            Section.COUNTING,
            "Count only the records that meet a condition, such as 'age >= 55', 'ward in A,B' or "
            "'fbs is missing or fbs < 7'.",
            keyword="str | Sequence[str]",
        ),
    ] = ()
    drop_undeclared: Annotated[
        bool, Setting(Section.COUNTING, "Leave out records outside the declared levels.")
    ] = False
    max_levels: Annotated[
        LevelCount, Setting(Section.COUNTING, "The most levels to discover in a column.")
    ] = 500
    checks: Annotated[
        bool,
        Setting(
            Section.COUNTING,
            "Ask the sites what they noticed, how many records are left out, and whether they "
            "code alike.",
        ),
    ] = True

    def variable(self, name: str) -> Variable:
        """Return the column as declared, or with its levels still to be discovered."""
        return self._by_name.get(canonical(name)) or Variable(name)

    @cached_property
    def _by_name(self) -> dict[str, Variable]:
        """Of two definitions of a column, the first holds."""
        return {canonical(variable.name): variable for variable in reversed(self.variables)}


class ProtectionSettings(Settings, frozen=True):
    """What keeps single records from showing in the result."""

    epsilon: Annotated[
        Epsilon | None,
        Setting(
            Section.PROTECTION,
            "Protect each record by differential privacy. Levels must be declared.",
        ),
    ] = None
    delta: Annotated[Delta, Setting(Section.PROTECTION, "The δ that goes with epsilon.")] = 1e-6
    min_cell: Annotated[
        Annotated[int, Meta(ge=0, le=limits.MAX_MIN_CELL)] | None,
        Setting(
            Section.PROTECTION,
            "Withhold rows of the pooled table, to hide its counts above 0 and below this.",
            default="off, but 5 for a Table 1",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.epsilon and self.checks_cells:
            raise InputError("min_cell hides exact counts, and epsilon opens none; choose one")

    @property
    def checks_cells(self) -> bool:
        """Whether small counts are suppressed. A `min_cell` of 0 or 1 turns that off."""
        return (self.min_cell or 0) > 1


class ErrorRate(Settings, frozen=True):
    """How many false discoveries are tolerated, within one run or across many."""

    alpha: Annotated[
        Fraction, Setting(Section.ERROR_RATE, "The error rate that a batch or a ledger keeps.")
    ] = 0.05
    ledger: Annotated[
        str | None,
        Setting(
            Section.ERROR_RATE,
            "Decide by SAFFRON, with one error budget for all runs that name this file.",
            option=Path,
            keyword="str | PathLike[str] | None",
        ),
    ] = None


class Participation(Settings, frozen=True):
    """Who takes part, and what the secure sum must withstand."""

    clients: Annotated[
        Annotated[int, Meta(ge=1, le=limits.MAX_CLIENTS)] | None,
        Setting(
            Section.SITES,
            "How many nodes to wait for, or how many virtual sites to deal one file to.",
            default="those present",
        ),
    ] = None
    participants: Annotated[
        tuple[str, ...],
        Setting(
            Section.SITES,
            "In a federation, the name of a site that takes part.",
            default="all",
            in_run_config=False,
        ),
    ] = ()
    min_clients: Annotated[
        int,
        Meta(ge=limits.MIN_CLIENTS, le=limits.MAX_CLIENTS),
        Setting(Section.SITES, "The fewest sites in any sum."),
    ] = limits.MIN_CLIENTS
    max_dropout: Annotated[
        float,
        Meta(ge=0, lt=0.5),
        Setting(
            Section.SITES,
            "The share of sites that the run may lose, rounded down. Below 1/2.",
            default="1/3",
        ),
    ] = 1 / 3
    colluding: Annotated[
        float,
        Meta(ge=0, le=1 / 3),
        Setting(Section.SITES, "The share of sites that may collude with the server, rounded up."),
    ] = DEFAULT_COLLUDING
    keepers: Annotated[
        tuple[Annotated[int, Meta(ge=0)], ...],
        Setting(
            Section.SITES,
            "The node ids of three to five keepers. In process, the ids are 0, 1, 2 and so on.",
            default="five at random",
        ),
    ] = ()
    allow_refusals: Annotated[
        bool, Setting(Section.SITES, "Go on without sites that refuse, with a warning.")
    ] = False
    timeout: Annotated[
        float,
        Meta(gt=0, le=86_400),
        Setting(Section.SITES, "Seconds to wait for the nodes, and for each exchange."),
    ] = 120.0
    unsafe_sharing: Annotated[
        tuple[Annotated[int, Meta(ge=2)], Annotated[int, Meta(ge=2)]] | None,
        Setting(
            Section.SITES,
            "A degree and threshold in place of the safe ones. Only for benchmarks.",
            option=False,
            in_run_config=False,
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.keepers and not MIN_KEEPERS <= len(set(self.keepers)) <= MAX_KEEPERS:
            raise InputError("keepers must name three to five different clients")

    def refuse_named_sites(self) -> None:
        """Refuse `participants` in a run outside a federation, where sites have no names."""
        if self.participants:
            raise InputError(
                "participants names the sites of a federation; pass --federation, or in Python "
                "use Federation"
            )

    def quorum(self, started: int) -> Quorum:
        """Turn the shares of sites that may drop out or collude into numbers of sites."""
        return Quorum.of(started, self.max_dropout, self.colluding, self.min_clients)


class StudyWideSettings(Settings, frozen=True):
    """All the settings that a study's analyses share."""

    counting: Counting = Counting()
    protection: ProtectionSettings = ProtectionSettings()
    error_rate: ErrorRate = ErrorRate()
    participation: Participation = Participation()
    seed: Annotated[
        Seed | None,
        Setting(
            Section.METHOD,
            "Fixes sketches, simulated p-values and simulated sites. Never keys, masks or noise.",
            default="random in a simulation, and fixed on real sites",
        ),
    ] = None
    # Columns whose levels a simulation took from its data, so that their order means nothing.
    found_in_data: tuple[str, ...] = ()
