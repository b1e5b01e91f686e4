"""A release, as a plan holds it and a site's policy judges it, and its opened total."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

from fedchi2_flwr import small_counts
from fedchi2_flwr.errors import Fault, InputError
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.composition import Protection
from fedchi2_flwr.releases.protections.noisy.budget import Budget
from fedchi2_flwr.releases.scope import Subtotal
from fedchi2_flwr.screen_sentences import Statement
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Question, SiteCounts, Table

T = TypeVar("T")


class Kind(StrEnum):
    """All that can leave a site. Its operator has to understand each, so there are few."""

    LEVEL_UNION = "level union"
    MARGINALS = "marginals"
    SEALED_STATISTIC = "sealed statistic"
    SKETCH = "sketch"
    TABLE = "table"
    PER_SITE_SUMS = "per-site sums"
    NOISY_TABLE = "noisy table"
    CUSTOM_SUM = "custom sum"


class ProgramAccount(NamedTuple):
    """What a release that is a program says of itself. `assurances` makes sentences of it.

    Attributes
    ----------
    subject
        It completes "For …, the analyst learns". If it is empty, the tables are named.
    settings
        All of the release's settings, as an operator can read them.
    answer
        It completes "The keepers learn all that the analyst learns of …".
    sealed
        It completes "Two keepers together could learn …".
    promise
        A sentence on what `min_cell` does. It is used only if that is set.
    headline
        The part of the promise that the approval screen shows without its details.
    leaks
        How the answer itself can show a small count or one record.
    """

    subject: str
    settings: dict[str, Any]
    answer: str
    sealed: str
    promise: str
    headline: Statement
    leaks: tuple[small_counts.Leak, ...]


class RecordUse(NamedTuple):
    """One set of records that a release answers on, and how it divides them.

    It is all that a site knows of a release when it compares answers.

    Attributes
    ----------
    kind
        "table" stands for any test.
    places
        The variables that a record needs. A model has its outcome first. A Table 1 has its groups
        last, and so have curves, after their time and their status.
    opens_cells, hides_counts
        Whether the counts of its cells are opened, and whether some of them can be hidden.
    ranked
        The place of a numeric variable by which the records are put in order. It is not summed.
    times, event
        For curves: where the time is cut, if not at round times, and the level that is the event,
        if not the last.
    """

    kind: Literal["table", "Table 1", "model", "curves"]
    places: Table
    opens_cells: bool = False
    hides_counts: bool = False
    ranked: int | None = None
    times: tuple[float, ...] = ()
    event: str | None = None


class Release(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The declaration of one summand under one protection. `catalog` has all of them.

    Its fields are all that the analyst chooses, and they are fixed before any record is read. A
    subclass gives its tag, `kind`, `method` and fields, and names its two halves in `compose`. The
    other methods pass a policy's questions on to those halves.
    """

    kind: ClassVar[Kind]
    # The name under which a site's policy allows the release.
    method: ClassVar[str]
    # If the release looks at each site apart: the method that does so without `min_cell`.
    per_site_method: ClassVar[str | None] = None
    # Whether analyses that differ only in their tables can share one release.
    takes_many_tables: ClassVar[bool] = True
    # Whether a table may have more than two variables. The marginals of such a table are whole
    # tables themselves, so most releases would show more than they say.
    takes_strata: ClassVar[bool] = False
    # Whether small counts are hidden cell by cell, and not with their whole row.
    hides_single_cells: ClassVar[bool] = False
    # Whether a record that lacks a row's value is counted as missing in its group, as in a Table 1.
    counts_missing: ClassVar[bool] = False

    tables: tuple[Table, ...] = ()

    def compose(self) -> Protection:
        """Return the release's summand, wrapped in its protection."""
        raise NotImplementedError

    def __repr__(self) -> str:
        # The approval screen prints releases, and must use the name that logs and plans have.
        fields = msgspec.structs.asdict(self)
        listed = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        return f"{self.name}({listed})"

    @property
    def name(self) -> str:
        """The release's tag, by which an encoded plan, a log and the approval screen know it."""
        return str(self.__struct_config__.tag)

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that the analyst chose for the release, besides its tables."""
        fields = msgspec.structs.asdict(self)
        return {name: value for name, value in fields.items() if name != "tables"}

    @property
    def prelude(self) -> "Release | None":
        """A release that is opened one round earlier, because the sites need its total."""
        return None

    @property
    def options(self) -> "tuple[Release, ...]":
        """What the release can turn out to be, once the levels are known."""
        return (self,)

    @property
    def budget(self) -> Budget | None:
        """The privacy budget that covers all that the release reveals, if there is one."""
        return None

    @property
    def precision(self) -> float | None:
        """How finely the server learns a statistic whose table stays hidden, if there is one."""
        return self.compose().summand.precision

    def uses(self) -> list[RecordUse]:
        """Say which records the release answers on. As a rule, each table has its own."""
        is_table1 = self.counts_missing and not self.budget
        opens_cells = any(option.kind is Kind.TABLE for option in self.options)
        return [
            RecordUse(
                "Table 1" if is_table1 else "table", table, opens_cells, self.withholds_rows(table)
            )
            for table in self.tables
        ]

    def announced(self, prelude: "Opened") -> Counts:
        """Return what the sites are told of the prelude's total."""
        return prelude.plain

    def check_tables(self, question: Question) -> None:
        """Refuse tables that the release cannot take, whatever their levels turn out to be."""
        if len(self.tables) > 1 and not self.takes_many_tables:
            raise InputError(f"release {self.name} takes a single table")
        for table in self.tables:
            question.check(table)
            self.check_shape(question, table)

    def check_shape(self, question: Question, table: Table) -> None:
        """Refuse a table with the wrong variables. Their levels may still be unknown."""
        self.compose().summand.check_shape(question, table)
        if len(table) > 2 and not self.takes_strata:
            raise InputError(f"release {self.name} takes one or two variables in a table")

    def settled(self, question: Question) -> "Release":
        """Choose among the options now that the levels are known, and refuse unsuitable tables."""
        self.compose().summand.check_levels(question)
        return self

    def counts_as(self, question: Question) -> str:
        """Return the method that a policy must allow. Some settings show as much as a table."""
        return "table" if self.compose().summand.shows_cells(question) else self.method

    def permissions(self, question: Question) -> set[str]:
        """Return the policy keys that a site must set, for settings that can ask for cells."""
        return self.compose().permissions(question)

    def withholds_rows(self, table: Table) -> bool:
        """Say whether some of the table's rows can be withheld while others are opened."""
        return self.compose().withholds_rows(table)

    def checks_every_cell(self, question: Question, table: Table) -> bool | None:
        """Say whether a large table has its cells checked for small counts, or only its marginals.

        It is None for a small table and without `min_cell`, where the choice does not arise.
        """
        return self.compose().checks_every_cell(question, table)

    def equations(self, question: Question, table: Table) -> tuple[list[str], int]:
        """Name the equations in the cells that the analyst chose, and say how many are safe."""
        return self.compose().summand.equations(question, table)

    def fewest_sites(self, question: Question) -> int:
        """Return how many sites it takes for the total not to show each site's part."""
        return self.compose().summand.fewest_sites(question)

    def reveals(self, question: Question) -> tuple[Notice, ...]:
        """Say what the server learns."""
        return self.compose().reveals(question)

    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        """Say what the sites learn, which is whatever the server announces to them."""
        return self.prelude.reveals(question) if self.prelude else ()

    def account(self, question: Question) -> ProgramAccount:
        """Say what a program promises and risks. Each has its own words, and a test of them."""
        raise NotImplementedError

    def check_records(self, question: Question, site: SiteCounts) -> None:
        """Raise any fault of the release's own, for whoever holds the records and checks them."""

    def advice_on_fault(self, question: Question, fault: Fault, column: str) -> str:
        """Say what to change in the study, if the release can be the cause of a site's fault."""
        return ""

    def advice_on_permission(self, permission: str) -> str:
        """Say what to do about a policy that lacks one of the release's `permissions`."""
        return ""


@dataclass(frozen=True, eq=False)
class Opened(Subtotal):
    """A release with its total, which it decodes once for all the analyses that share it."""

    release: Release

    def holds(self, kind: type) -> bool:
        """Say whether the release decodes into values of this type."""
        return all(isinstance(value, kind) for value in self._decoded)

    def values(self, kind: type[T], tables: Iterable[Table] | None = None) -> list[T]:
        """Return the decoded value of each of `tables`, or all the values.

        Raise TypeError unless they are of the type `kind`.
        """
        wanted = self._decoded if tables is None else [self._by_table[table] for table in tables]
        values = [value for value in wanted if isinstance(value, kind)]
        if len(values) < len(wanted):
            raise TypeError(f"release {self.release.name} does not decode into {kind.__name__}")
        return values

    @cached_property
    def _decoded(self) -> Sequence[object]:
        return self.release.compose().decode(self)

    @cached_property
    def _by_table(self) -> dict[Table, object]:
        return dict(zip(self.scope.tables, self._decoded, strict=True))
