"""What a file's first rows show of a misreading, kept so that any later study can be judged by it.

`layout` judges a file's shape for one study, and looks at columns that the study does not use. A
frozen copy has no such columns, and serves many studies. So it keeps each sign with the studies to
which it applies::

    sex,smokes,n        A study of sex and smokes is refused, since n looks like counts.
    f,no,22             A study of sex and n is not, since it means n as a variable.
    f,yes,18
"""

from collections.abc import Collection, Iterator, Sequence

from fedchi2_flwr.errors import Fault, RecordsError
from fedchi2_flwr.reading import counts_shape, row_patterns
from fedchi2_flwr.reading.preview import PREVIEW_COLUMNS, Preview
from fedchi2_flwr.reading.records import ShapeSign
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind


def signs_of_counts(preview: Preview, usable: Sequence[int]) -> Iterator[ShapeSign]:
    """Find what looks like counts, for any study of the columns at the indices `usable`."""
    for column in counts_shape.named_like_counts(preview, ()):
        yield ShapeSign("counts", column.name)

    for column, dimensions in counts_shape.tables_of_counts(preview, ()):
        varying = [other for other in map(preview.column, usable) if other.distinct > 1]
        inside = [other.name for other in varying if counts_shape.is_among(other, dimensions)]
        outside = [other.name for other in varying if other.name not in inside]
        if inside:
            yield ShapeSign("counts", column.name, one_of=tuple(inside), none_of=tuple(outside))

    for column in preview.varying:
        tested = [index for index in usable if index < PREVIEW_COLUMNS and index != column.index]
        if counts_shape.possible_counts(preview, tested) is column:
            others = tuple(other.name for other in preview.varying if other is not column)
            yield ShapeSign("maybe-counts", column.name, all_of=others)


def signs_of_repeated_ids(preview: Preview) -> Iterator[ShapeSign]:
    """Find a column that names some people in several rows."""
    if column := row_patterns.repeated_id(preview):
        yield ShapeSign("repeated-ids", column.name)


def issues_for(signs: Sequence[ShapeSign], names: Collection[str], origin: str) -> list[DataIssue]:
    """Return the data issues for a study of these columns, or refuse a file of counts."""
    issues = []
    for sign in signs:
        if not sign.applies_to(names):
            continue
        if sign.kind == "counts":
            raise looks_like_counts(origin, sign.column)
        kind = IssueKind.MAYBE_COUNTS if sign.kind == "maybe-counts" else IssueKind.REPEATED_IDS
        issues.append(DataIssue(kind, labels=(sign.column,)))
    return issues


def looks_like_counts(origin: str, name: str) -> RecordsError:
    """Make the error for a file of counts that was given as records."""
    return RecordsError(
        Fault.UNNAMED_COUNTS,
        f"{origin}: column {name!r} looks like counts. If each row stands for that many records, "
        f"pass --weight {name!r}; if not, pass --weight ''",
    )
