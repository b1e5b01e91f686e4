"""Which studies a client of a model's classes answers.

To such a client, "a" and "A" are two classes. Conditions, aliases and formulas compare values
without case, and so would join them. A formula could also turn measurements into small numbers,
which pass for public classes. So a study may only declare the classes, or mark some as missing.

A refusal here names its site. So it depends on the question alone, and not even on whether the
site's labels are names or numbers.
"""

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.study.question import Question


def refuse_inexact(question: Question) -> None:
    """Raise SiteError unless the question can be answered with each class as an exact value."""
    if question.where or any(own.formula or own.aliases for own in question.definitions):
        raise SiteError(
            "a client made by from_labels takes no `where`, aliases or formulas. To choose "
            "classes, use `missing`, or declare levels and set drop_undeclared. For the rest, "
            "use from_records"
        )
    for variable in question.variables:
        level_of = {variable.key(level): str(level) for level in variable.levels}
        for mark in question.missing:
            if level_of.get(variable.key(mark), mark) != mark:
                raise SiteError(
                    "a level and a mark for missing values differ only in spelling, which to "
                    "from_labels makes two classes. Set verbatim = true, or else leave out the "
                    "mark and set drop_undeclared"
                )
