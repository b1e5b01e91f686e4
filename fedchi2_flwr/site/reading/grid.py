"""Rows of cells, from a text file or a sheet: finding the header and tallying what follows."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from fedchi2_flwr.errors import Fault, RecordsError, SiteError
from fedchi2_flwr.limits import MAX_LEVELS
from fedchi2_flwr.site.reading.header import Row, own_header
from fedchi2_flwr.site.reading.records import Wanted, locate, unreadable
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.origin import Reading

Rows = Generator[Row, None, None]

HEAD_ROWS = 200
CHECK_EVERY = 25_000
_COUNT_NAMES = {"count", "counts", "n", "freq", "frequency", "weight", "cases", "total"}


@dataclass(frozen=True)
class Header:
    """The header's line and cells, and the places of the columns to read."""

    origin: str
    line: int
    cells: list[str]
    places: list[int]
    bounded: list[int]  # positions in `places` whose values must stay few

    @property
    def names(self) -> list[str]:
        return [" ".join(self.cells[place].split()) for place in self.places]


def header_from(origin: str, row: Row, wanted: Wanted, reading: Reading) -> Header:
    """Choose the wanted columns and the weight column, or one that looks like it."""
    line, cells = row
    named = [cell for cell in cells if cell.strip()] if wanted.names is None else wanted.names
    places = [locate(cells, name.strip(), origin) for name in named]
    free = {canonical(name) for name in wanted.unbounded}
    if reading.weight:
        places.append(locate(cells, reading.weight, origin))
        free.add(canonical(reading.weight))
    elif reading.weight is None and (suspect := count_like(cells)) is not None:
        places.append(suspect)
        free.add(canonical(cells[suspect]))
    places = list(dict.fromkeys(places))
    bounded = [i for i, place in enumerate(places) if canonical(cells[place]) not in free]
    return Header(origin, line, cells, places, [] if wanted.names is None else bounded)


def count_like(cells: Sequence[str]) -> int | None:
    """Find a column that may hold counts. In a wide table, "weight" is usually body weight."""
    names = _COUNT_NAMES if sum(map(bool, cells)) <= 4 else _COUNT_NAMES - {"weight"}
    return next((place for place, cell in enumerate(cells) if canonical(cell) in names), None)


def named_header(head: Sequence[Row], wanted: Wanted, reading: Reading) -> Row | None:
    """Return the row that the settings point to, or else the first with all expected names."""
    if reading.header_row:
        return next((row for row in head if row[0] == reading.header_row), None)
    finding = wanted.names if wanted.own_columns is None else wanted.own_columns
    names = {canonical(name) for name in finding or ()}
    rows = (row for row in head if names and names <= {canonical(cell) for cell in row[1]})
    return next(rows, None)


def likely_header(origin: str, head: Sequence[Row], wanted: Wanted, reading: Reading) -> Row:
    """Return the first row that is as full as any. An index column may lack its name."""
    if reading.header_row:
        raise unreadable(origin, f"--header-row {reading.header_row} is not a row of the file")
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in head]
    if not any(filled):
        raise unreadable(origin, "it is empty; even a site without records needs a header")
    if wanted.own_columns is not None and (own := own_header(head)):
        return own
    for row, count in zip(head, filled, strict=True):
        if count and count + (not row[1][0].strip()) >= max(filled):
            return row
    raise unreadable(origin, "no header was found; name its line with --header-row")


def tally(rows: Iterable[Row], header: Header, reading: Reading) -> Counter[tuple[str, ...]]:
    """Count the rows below the header. Blank rows and repeats of the header are skipped."""
    counts: Counter[tuple[str, ...]] = Counter()
    selected = _selected(rows, header, reading)
    seen: dict[int, set[str]] = {place: set() for place in header.bounded}
    while chunk := Counter(islice(selected, CHECK_EVERY)):
        counts.update(chunk)
        for place, values in seen.items():
            values.update(row[place] for row in chunk)
            if len(values) > 2 * MAX_LEVELS:
                raise too_many_levels(header.origin, header.names[place], MAX_LEVELS)
    drop_non_records(counts, header)
    return counts


def drop_non_records(counts: Counter[tuple[str, ...]], header: Header) -> None:
    title = [canonical(header.cells[place]) for place in header.places]
    # With one column, a value equal to its name cannot be told from a repeated header.
    if len(title) > 1:
        first = {row[0] for row in counts}
        alike = {value for value in first if canonical(value) == title[0]}
        for row in [row for row in counts if row[0] in alike]:
            if list(map(canonical, row)) == title:
                del counts[row]


def too_many_levels(origin: str, name: str, most: int) -> SiteError:
    reason = f"column {name!r} has more than {most:,} different values"
    return RecordsError(
        Fault.UNRELEASABLE,
        f"{origin}: {reason}. If it is numeric, cut it at edges; an identifier cannot be tested",
        name,
    )


def _selected(rows: Iterable[Row], header: Header, reading: Reading) -> Iterator[tuple[str, ...]]:
    width, places = len(header.cells), header.places
    named = max(place for place, cell in enumerate(header.cells) if cell.strip()) + 1
    for line, cells in rows:
        if line <= header.line or not any(map(str.strip, cells)):
            continue
        if len(cells) != width:
            if any(map(str.strip, cells[width:])):
                raise _ragged(header, line, cells, "quote values that contain the separator")
            if len(cells) < named and not reading.pad_rows:
                advice = "remove it, or pass --pad-rows if short rows only lack their last values"
                raise _ragged(header, line, cells, advice)
            cells.extend([""] * (width - len(cells)))
        yield tuple([cells[place] for place in places])


def _ragged(header: Header, line: int, cells: Sequence[str], advice: str) -> SiteError:
    return unreadable(
        header.origin,
        f"line {line} has {len(cells)} field(s) and the header has {len(header.cells)}; {advice}",
    )
