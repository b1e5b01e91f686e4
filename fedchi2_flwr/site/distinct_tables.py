"""The tables of a site's other plans, each once, so that `audit` can take them together.

A total can be in one study, and each of its parts in another. But a site can have answered
thousands of plans, which mostly ask for the same tables, and each has a value for every record.
"""

from collections.abc import Hashable, Sequence
from functools import cache

from fedchi2_flwr.site.counted_records import CountedTable, Side

# These bound the memory: a table takes up to about 20 bytes for each of the site's rows.
_MOST_TABLES = 2000
_MOST_ROWS_OF_ALL_TABLES = 50_000_000


class DistinctTables:
    """Keeps the first of all tables that count the same records alike.

    Attributes
    ----------
    sources
        For each table that is kept, the words for its plan.
    has_all
        Whether there was room for every table that differs from the others.
    """

    def __init__(self) -> None:
        self.sources: dict[CountedTable, str] = {}
        self.has_all = True
        self._seen: set[Hashable] = set()

    def add(self, tables: Sequence[CountedTable], source: str) -> None:
        """Keep those of one plan's tables that are new."""
        subgroup = tables[0].subgroup
        room = min(_MOST_TABLES, _MOST_ROWS_OF_ALL_TABLES // max(1, len(subgroup)))
        of_subgroup = tables[0].chosen_by, hash(subgroup.tobytes())
        fingerprint = cache(_fingerprint)
        for table in tables:
            sides = tuple(map(fingerprint, table.sides))
            key = table.kind, table.opens_cells, table.use.hides_counts, of_subgroup, sides
            if key in self._seen:
                continue
            if len(self.sources) >= room:
                self.has_all = False
                return
            self._seen.add(key)
            self.sources[table] = source


def _fingerprint(side: Side) -> Hashable:
    values = side.levels if side.numbers is None else side.numbers
    return side.columns, hash(values.tobytes())
