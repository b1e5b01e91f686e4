"""The settings that say where the data are and how their files are laid out."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.settings import Section, Setting, Settings
from fedchi2_flwr.text import LONGEST_QUOTE

ShareOfSites = Annotated[float, Meta(ge=0, le=1)]
# As long as a real study waits unless its `timeout` says otherwise.
DEFAULT_DEADLINE = 120.0

_CONFIRMABLE = ("weights", "totals", "missing-codes", "repeated-ids", "blanks")


class Reading(Settings, frozen=True):
    """How a site's file is laid out. Whatever is None is detected."""

    weight: Annotated[
        str | None,
        Setting(
            Section.READING,
            "A column that says how many records each row stands for. Set it to an empty string "
            "if a column merely looks like counts.",
        ),
    ] = None
    separator: Annotated[
        Annotated[str, Meta(pattern=r'^(tab|[^"\r\n])$')] | None,
        Setting(Section.READING, "One character, or 'tab'.", "comma, semicolon, tab or bar"),
    ] = None
    encoding: Annotated[
        str | None,
        Setting(
            Section.READING,
            "Such as cp1250 or mac-roman, which cannot be told from Windows-1252.",
            "UTF-8, UTF-16, UTF-32 or Windows-1252",
        ),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None,
        Setting(
            Section.READING,
            "The decimal mark, where 1,234 could be a decimal or a thousand.",
            "from the column's values",
        ),
    ] = None
    sheet: Annotated[
        str | None, Setting(Section.READING, "The sheet of a workbook.", "the one with the records")
    ] = None
    header_row: Annotated[
        Annotated[int, Meta(ge=1, le=limits.MAX_HEADER_ROW)] | None,
        Setting(Section.READING, "The header's line, from 1.", "found in the first 200 rows"),
    ] = None
    pad_rows: Annotated[
        bool, Setting(Section.READING, "Read short rows as ending in empty cells.")
    ] = False
    skip_rows: Annotated[
        Annotated[int, Meta(ge=0, le=100)] | None,
        Setting(
            Section.READING,
            "How many rows below the header are no records, such as question texts or units.",
            "refuse if there seem to be any",
        ),
    ] = None
    totals: Annotated[
        tuple[str, ...],
        Setting(Section.READING, "A label whose rows are totals or footers, to leave out."),
    ] = ()
    fill_down: Annotated[
        tuple[str, ...],
        Setting(Section.READING, "A column in which an empty cell repeats the value above it."),
    ] = ()
    hidden_rows: Annotated[
        Literal["count", "skip"] | None,
        Setting(
            Section.READING, "What to do with an xlsx sheet's hidden rows.", "count, with a warning"
        ),
    ] = None
    value_labels: Annotated[
        bool, Setting(Section.READING, "In SPSS, Stata and SAS files, read labels and not codes.")
    ] = True
    mapping: Annotated[
        str | None,
        Setting(
            Section.READING,
            "A TOML file that maps the site's own column names and codes to the study's.",
            option=Path,
            keyword="str | PathLike[str] | None",
        ),
    ] = None
    confirm: Annotated[
        tuple[str, ...],
        Setting(
            Section.READING,
            "A data issue to dismiss: weights, totals, missing-codes, repeated-ids or blanks. "
            "For one column only, write missing-codes:COLUMN.",
            option=list[str],
        ),
    ] = ()

    def __post_init__(self) -> None:
        for position, entry in enumerate(self.confirm):
            issue, _, column = entry.partition(":")
            if entry not in _CONFIRMABLE and not (issue == "missing-codes" and column.strip()):
                raise InputError(
                    f"confirm[{position}]: {entry[:LONGEST_QUOTE]!r} is not allowed; choose from "
                    f"{', '.join(_CONFIRMABLE)}, missing-codes:COLUMN"
                )


# Flower's configs have no lists, so these are written with commas.
READING_LISTS = ("totals", "fill_down", "confirm")


class OwnReading(Struct, frozen=True):
    """How one local source is read, if it has settings of its own.

    Attributes
    ----------
    index
        Its place among the sources.
    name
        What a result calls it.
    reading
        The settings for all sources, with its own on top.
    has_own_decimal
        Whether its own settings name the decimal mark, even if that is the one for all.
    """

    index: int
    name: str
    reading: Reading
    has_own_decimal: bool


def reading_of(index: int, for_all: Reading, files: Iterable[OwnReading]) -> Reading:
    """Return the settings with which the local source at this index is read."""
    return next((own.reading for own in files if own.index == index), for_all)


class Origin(Settings, frozen=True):
    """Where the data are: at real "sites", in the "demo" data set, or in the named local files.

    All the other fields are for virtual clients. Real sites ignore them.
    """

    data: Literal["demo", "sites"] | tuple[str, ...] = "demo"
    reading: Reading = Reading()
    files: Annotated[
        tuple[OwnReading, ...],
        Setting(
            Section.READING,
            "Any of these settings for one local file, under its name. They win over those for "
            "all files. On the command line, use `--file`.",
            option=False,
            in_run_config=False,
            keyword="Mapping[str, ReadingKeywords]",
        ),
    ] = ()
    site_column: Annotated[
        str | None,
        Setting(Section.SIMULATION, "Make one site of each value in this column of a single file."),
    ] = None
    skew: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Setting(
            Section.SIMULATION,
            "Deal each level of the first column by Dirichlet shares with this parameter. "
            "Smaller is more uneven.",
        ),
    ] = None
    dropout: Annotated[
        ShareOfSites,
        Setting(Section.SIMULATION, "The share of sites that vanish before their last upload."),
    ] = 0.0
    flaky: Annotated[
        ShareOfSites,
        Setting(Section.SIMULATION, "The share of sites that vanish at a random stage."),
    ] = 0.0
    delay: Annotated[
        float,
        Meta(ge=0, le=60),
        Setting(Section.SIMULATION, "Seconds before each reply, under Flower.", option=False),
    ] = 0.0
    fleet: Annotated[
        str | None,
        Setting(
            Section.SIMULATION,
            "Run on modelled devices and a simulated clock, in shares such as "
            "'weak-phone=20, mid-phone=70, server=10'.",
        ),
    ] = None
    devices: Annotated[
        str | None,
        Setting(
            Section.SIMULATION,
            "Your own kinds of device for the fleet, such as 'tablet: like=mid-phone, slowdown=3'.",
        ),
    ] = None
    deadline: Annotated[
        Annotated[float, Meta(gt=0, le=1e12)] | None,
        Setting(
            Section.SIMULATION,
            "Seconds on the fleet's clock that the server waits in each exchange.",
            default=f"{DEFAULT_DEADLINE:g}",
        ),
    ] = None
    partition_seed: int = 0  # fixes how records are dealt out to virtual clients

    def __post_init__(self) -> None:
        if self.data == "sites" and (self.dropout or self.flaky or self.skew or self.delay):
            raise InputError("dropout, flaky, skew and delay apply only to simulations")
        if self.fleet is None and (self.devices or self.deadline):
            raise InputError(
                "devices and deadline apply only to a simulated fleet; set fleet too, or use "
                "timeout to wait on the real clock"
            )
        if self.data == "sites" and self.fleet is not None:
            raise InputError("fleet applies only to simulations")
        if self.skew and not self.is_pooled:
            raise InputError("skew applies only when one file is dealt out to virtual clients")
        if self.site_column and not self._is_one_file:
            raise InputError("site_column needs exactly one file")

    @property
    def paths(self) -> tuple[str, ...]:
        """The local files, if the data are in any."""
        return () if isinstance(self.data, str) else self.data

    @property
    def is_pooled(self) -> bool:
        """Whether one set of records is dealt out at random."""
        return not self.site_column and (self.data == "demo" or self._is_one_file)

    @property
    def _is_one_file(self) -> bool:
        return len(self.paths) == 1
