"""How a site says that its records do not fit a request, without saying who it is.

A site that refused by name would tell the server something about its records. So it uploads as
usual, but raises a flag for its fault and one for the column at fault, and sends random words in
place of all its values. The server learns that some site had that fault: not which site, not how
many, and nothing of the sum.

Layout
------
The open part of every upload begins with 17 + C words of 64 bits. The question has C columns: its
variables, and then those that only conditions and formulas read (`Question.names`).

==========  ===========================================================================
Word        Flag
==========  ===========================================================================
0 to 16     The fault with that number in `slots.SLOTS`
17 + c      The fault lies in column c, counted from 0
==========  ===========================================================================

A site without a fault sets them all to 0. A site at fault draws every word of its upload uniformly
at random, in the open part and in the sealed part, and then sets to 0 each flag that does not
apply. It raises one of the first 17, and at most one of the others. Column names are compared as
`labels.canonical` spells them.

For example, with the variables (sex, age), a code of -99 in `age` raises words 8 and 18.
"""

import os

import numpy as np

from fedchi2_flwr.errors import Fault, RecordsError, RefusalError
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.slots import FAULTS
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.formulas import ADVICE_ON_BRANCHES
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.text import listing


def flag_count(question: Question) -> int:
    """Return how many words the flags take at the start of an upload."""
    return len(FAULTS) + len(question.names)


def spoiled(error: RecordsError, question: Question, layout: Layout) -> Vectors:
    """Return the upload of a site at fault: its flags, and random words for everything else."""
    column = canonical(error.column or "")
    is_raised = [fault is error.fault for fault in FAULTS]
    is_raised += [canonical(name) == column for name in question.names]
    noise = Vectors.from_bytes(os.urandom(layout.bytes), layout)
    plain = noise.plain.copy()
    flags = plain[: flag_count(question)]
    flags[np.logical_not(is_raised)] = 0
    return Vectors(plain, noise.sealed.copy())


def raise_if_flagged(plain: Counts, question: Question, plan: Plan | None = None) -> None:
    """Raise RefusalError if the opened part of a sum shows that some site had a fault.

    The error ends with any advice that the `plan` has on that fault.
    """
    fault_words = plain[: len(FAULTS)]
    column_words = plain[len(FAULTS) : flag_count(question)]
    faults = [FAULTS[slot] for slot in np.flatnonzero(fault_words)]
    if not faults:
        return
    columns = [question.names[place] for place in np.flatnonzero(column_words)]
    where = f" (column {listing(columns)})" if columns else ""
    advice = plan.advice_on(faults, columns) if plan else ""
    if Fault.NO_COLUMN in faults and set(columns) & set(question.columns_in_choices):
        advice += f". {ADVICE_ON_BRANCHES}"
    wording = "; and ".join(fault.value for fault in faults)
    raise RefusalError(
        f"at some site, {wording}{where}. The run does not show which site, and "
        "opened nothing else. Each operator can see it in the site's log, or with "
        f"`fedchi2 check`{advice}"
    )
