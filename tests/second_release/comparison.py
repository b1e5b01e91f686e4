"""Whether today's values and texts still hold all that was recorded. New keys are allowed."""

import re
from math import isclose, log

from fedchi2_flwr.small_counts import KEEPERS_ON_CELLS, KEEPERS_ON_MEANS, KEEPERS_ON_TOTALS
from tests.release_0_1 import comparison as first_release

# Released words, and those that deliberately replace them, wherever they appear: in a result, in
# how it is shown, in a log or in a refusal. To add a sentence, replace the one before it by both.
# Write single spaces, however the product wraps the text. {largest} stands for min_cell less 1.
CORRECTIONS = {
    # Withholding rows does not ensure that no small count shows: their pattern can give one away.
    "so that no count from 1 to {largest} shows": "to hide counts from 1 to {largest}",
    # Tables are checked one by one, and missing values are a count like any other.
    "were withheld, other than those of missing values.": "were withheld in each table on its own.",
    "Small counts of missing values were not withheld.": "",
    # The promise left out the ways in which a small count can still show.
    "no cell or total from 1 to {largest} was opened": (
        "Each pooled table is checked on its own, and its cells and totals from 1 to {largest} are "
        "withheld. Such a count can still show through the checks on "
        "the data, means and SDs, comparing tables, studies or runs, and sites that help the "
        "analyst or each other."
    ),
    # The advice could not work for the 2×2 table that was recorded with it.
    "Merge rare levels with aliases or `other`, or swap x and y, since only rows can be "
    "withheld.": (
        "Two levels cannot be merged, so it takes more records of the rare one: widen any subgroup "
        "in `where`, or move the cut-off that defines the levels."
    ),
    # A site's refusal made the same promise.
    "opens no count below": "withholds counts below",
    # The keepers now decide whether a column has too few different numbers for its mean.
    KEEPERS_ON_MEANS: "",
    # They also decide whether to open the number of all records.
    KEEPERS_ON_TOTALS: "",
    # A Table 1 now hides single cells, those of missing values included.
    KEEPERS_ON_CELLS: "",
    "each group, and how many of them lack each value, which rows are withheld so that no count "
    "from 1 to {largest} shows, the pooled table with those rows merged": (
        "each group, each group's counts of levels and of missing values, with only a range for "
        "those from 1 to {largest} and for others that would give them away"
    ),
    "the groups' sizes, which rows are withheld, the pooled counts of the others,": (
        "the groups' sizes, the pooled counts or ranges for them,"
    ),
    # The sites now say whether their strata are too sparse for that test.
    "its interval and for the Breslow–Day test": (
        "its interval and for the Breslow–Day test, with a rough score of how sparse the strata are"
    ),
    # In a study's methods, this read as if it were about the test before it.
    "No test was possible once small counts were withheld.": (
        "Once small counts were withheld, we could not test sex against cough with "
        "Pearson's χ² test of independence."
    ),
    # A result in Python named an option of the command line.
    "See --verbose.": "See to_text(verbose=True).",
    "name it with --missing": "name it with `missing=...`",
}
# Results that deliberately differ, with the keys that do. The rest must be as recorded.
CORRECTED_RESULTS = {
    # The keepers now calculate the answer, and open no stratum's marginals. With so few strata they
    # round the statistic to 1/64.
    "min-cell-strata": (
        *("statistic", "tested", "pvalue", "pvalue_asymptotic", "resolution"),
        *("warnings", "notices", "disclosure", "summary", "exchanges"),
    ),
}
# This Table 1 has small counts, and so bounds where it had numbers. See `hidden_cells`.
WITH_HIDDEN_CELLS = "table1"
# A Table 1 and a test no longer open the same things, so their study now names those of each.
DISCLOSED_APART = ("several-with-table1",)
# The list of what the checks on the data opened has gained the check of scale, at its end.
_LIST_OF_CHECKS = re.compile(r"From the checks on the data it learned.*?\.(?= |$)")
_ADDED_CHECK = re.compile(r",? and roughly which magnitudes of .*, or that none is")
# Under stock Flower the disclosure has gained a line that names the keepers, who are random.
_ADDED_KEEPERS = re.compile(
    r"(?:The keepers|In an earlier sum, which was unmasked too, they) were nodes \d[^.]*\."
)
# The values of {largest} in the recordings.
_LARGEST_WITHHELD = 4, 10, 99

# These say when, and by which version, a result was made.
_PROVENANCE = "date", "version"
# The wire protocol may change.
_TRAFFIC = "bytes_up", "bytes_down"


def corrected(text):
    """Return the text with single spaces and every correction made.

    It is applied to both sides, because a stored result keeps the sentences that it was written
    with, while the words around them are today's.
    """
    text = " ".join(text.split())
    replacements = {
        released.format(largest=largest): today.format(largest=largest)
        for released, today in CORRECTIONS.items()
        for largest in _LARGEST_WITHHELD
    }
    # The longest match wins, so words that are already corrected are not corrected again.
    replacements |= {today: today for today in replacements.values() if today}
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    text = re.sub(pattern, lambda match: replacements[match[0]], text)
    text = _LIST_OF_CHECKS.sub(_without_added_check, text)
    text = _ADDED_KEEPERS.sub("", text)
    return " ".join(text.split())


def _without_added_check(sentence):
    """The list's "and" moves when it gains an item, so it counts as a comma."""
    return re.sub(",? and ", ", ", _ADDED_CHECK.sub("", sentence[0]))


def without_note_on_scale(result):
    """Return a result without the note that the release's approvals do not cover that check."""
    kept = dict(result)
    if "results" in result:
        kept["results"] = list(map(without_note_on_scale, result["results"]))
    if "notices" in result:
        notices = result["notices"]
        kept["notices"] = [notice for notice in notices if notice["code"] != "scale-unchecked"]
        kept["notes"] = [note for note in result["notes"] if "in the same unit" not in note]
    return kept


def within_rounding(_key, old, new):
    """For what has no fresh noise. The recordings keep ten digits."""
    return isclose(old, new, rel_tol=1e-8, abs_tol=1e-12)


def within_keepers_noise(key, old, new):
    if key == "z":
        return isclose(old, new, abs_tol=1e-3)
    return first_release.within_keepers_noise(key, old, new)


def within_sites_noise(key, old, new):
    """For sums of the sites' own terms, which virtual sites blur afresh in every run."""
    if key.startswith("pvalue"):
        return isclose(log(old), log(new), rel_tol=0.02, abs_tol=0.02)
    return isclose(old, new, rel_tol=0.02, abs_tol=0.02)


def differences(old, new, close=within_keepers_noise, random=()):
    """List what differs. For traffic, and below a key in `random`, only the types count."""
    only_types = {*_PROVENANCE, *_TRAFFIC, *random}

    def walk(old, new, path):
        keys = [step for step in path if isinstance(step, str)]
        place = "/".join(map(str, path))
        if type(old) is not type(new) or (isinstance(old, list) and len(old) != len(new)):
            yield f"{place}: {old!r} became {new!r}"
        elif isinstance(old, dict):
            for name in old:
                if name in new:
                    yield from walk(old[name], new[name], (*path, name))
                else:
                    yield f"{place}/{name} is gone"
        elif isinstance(old, list):
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from walk(*pair, (*path, index))
        elif only_types.isdisjoint(keys) and not same(keys[-1], old, new):
            yield f"{place}: {old!r} became {new!r}"

    def same(key, old, new):
        if key == "exchanges":
            return first_release.same_exchanges(old, new)
        if isinstance(old, str):
            return corrected(old) == corrected(new)
        if isinstance(old, float):
            return close(key, old, new)
        return old == new

    return list(walk(old, new, ()))
