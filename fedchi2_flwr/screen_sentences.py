"""Every sentence of the approval screen, by name.

The screen is made of `Statement`s alone, and a statement can only be made of a `Sentence`. So this
list is complete, and tests/federation/test_screen_sentences.py requires a test for each name.

A sentence is written for a data protection officer, and should fit one line. What a statistician or
a cryptographer needs goes into the statement's details. A sentence may promise less than its
details and warn of more, but never the reverse.
"""

from dataclasses import dataclass, replace
from enum import Enum, unique
from typing import Self


@unique
class Sentence(Enum):
    """The fixed words of one item on the screen. Calling it with its values makes a statement."""

    # Who asks
    ASKS = "{analyst} asks {sites}."
    ABSENT = "Left out: {sites}."

    # Which columns and records
    COLUMN = "{names}: {definition}."
    ALL_RECORDS = "All records. A value is missing if it {missing}, or as defined above."
    SUBGROUP = (
        "Only the subgroup with {conditions}. A value is missing if it {missing}, or as defined "
        "above."
    )
    FORMULA_MISSING = "A formula's value is missing if it needs a missing input, or is undefined."
    UNDECLARED = "A value outside the categories counts as missing, which can select a subgroup."
    MISSING_COUNTED = (
        "A Table 1 leaves out records without a group, and counts its other missing values."
    )
    MISSING_LEFT_OUT = "A test or model leaves out the records that lack one of its own variables."

    # What the analyst gets
    LEVELS = "Which values of {names} exist at some site, however rare. Every site learns that too."
    ANSWER = "For {subject}: {facts}."
    FALLBACK = "If the table turns out too large: {facts}."
    CHECKS = "From checks on the data: {facts}."
    CHECKS_OF_THE_FILE = "From checks on the data, which look beyond the subgroup: {facts}."
    FAULT = "If some site's records do not fit: the kind of fault and its column, but not the site."
    SITES_LEARN_STUDY = "Every site learns the study, and what any checks on the data show."
    SITES_LEARN_ANSWER = (
        "Every site learns the study and any checks, and may learn part or all of the answer."
    )
    KEEPERS = "Keepers are the sites that handle hidden sums, and may learn the answer: {keepers}."

    # What is promised
    MASKED = (
        "Records leave this site only as masked sums, which open only once all sites asked are in."
    )
    SMALL_CELLS = (
        "Each pooled table is checked on its own, and its cells and totals from 1 to {largest} are "
        "withheld."
    )
    CELLS_OF_ONE = (
        "Each pooled table is checked on its own, and its cells and totals of 1 are withheld. "
        "That hides little, since a count that is known to be withheld for its size is 1."
    )
    MODEL_REFUSED = (
        "A model is refused if a predictor's category has from 1 to {largest} records, in all or "
        "with either answer of a yes-or-no outcome."
    )
    COX_REFUSED = (
        "Cox's model is refused if a predictor's category has from 1 to {largest} records or "
        "events."
    )
    QUANTILE_SIDES = "A median or quartile is withheld unless {least} records lie on each side."
    CURVE_SKIPS = "A survival curve skips a time if its step would rest on 1 to {largest} events."
    STRATA_WITHHELD = "A stratified test is withheld if it would rest on 1 to {largest} records."
    TREND_WITHHELD = (
        "A test of trend is withheld if its pooled table has a count of 1 to {largest}."
    )
    SMALL_SITE_LEFT_OUT = "A comparison of the sites leaves out a site with 1 to {largest} records."
    NOISE = (
        "Random noise gives each record differential privacy: ε = {epsilon:g} and δ = {delta:g} in "
        "each run."
    )
    BUDGET = (
        "The study can be repeated without a new approval, until this site's noisy answers have "
        "spent ε = {total:g} in all. That bounds what they show of one record, however they are "
        "combined."
    )
    FROZEN = (
        "Reruns, however many, use a frozen copy of this site's records. The analyst sees its date."
    )
    REFRESH_ENDS = (
        "Only your refresh renews that copy. If it changes these columns, the approval ends."
    )

    # What this site found
    OWN_EXPOSURE = (
        "This site joined late, or agreed to be left out. If others answered without it, the "
        "difference can show this site's own counts, small ones too. By approving, you accept that "
        "for all columns."
    )
    OTHER_CHECKS = (
        "Earlier answers on these columns used {checks}, and so hid other counts. Together with "
        "this one, they can show a hidden count."
    )
    TWIN_COLUMNS = (
        "Columns with nearly the same values here count as one, if studies ask different sites: "
        "{pairs}."
    )
    EXPOSED_SITES = (
        "Subtracting an earlier answer from this one can show the own counts of {sites}. The "
        "study runs only where that has been accepted."
    )
    ISOLATED_SITES = (
        "With the answers of other sets of sites, it can show the counts of {sites} alone, small "
        "ones too."
    )
    BUDGET_LEFT = (
        "This site has spent ε = {epsilon:g} and δ = {delta:g} of its privacy budget, and has "
        "ε = {epsilon_left:g} and δ = {delta_left:g} left."
    )
    NOT_COMPARED = "The site's records do not fit the study, so it could not compare any answers."
    CLOSE_ANSWERS = (
        "The analyst can subtract {first} and {second}. {only} {records} of this site's records "
        "{lie} between the two, {cause}, and could be shown."
    )
    MORE_CLOSE_ANSWERS = "For {causes} more cause(s), answers differ by under {few} records here."
    OTHER_SITES_MAY_ADD = "Other sites may have more records between such answers, or none."
    NO_NEWS = "This study adds nothing to {findings} finding(s) that come with {studies} anyway."
    RELATED_COLUMNS = (
        "One table can give away a small count that another hides: {pairs}. The count may be this "
        "site's or another's."
    )
    PARTLY_SEARCHED = (
        "The site has too few records, or its answers too many columns, to search them all for a "
        "total and its parts, which can give a hidden count. Look for those yourself."
    )
    OTHER_ORDER = (
        "Another table has {names} in another order, and so hides other counts. Together they can "
        "show a hidden count."
    )
    MERGED_BEFORE = (
        "With an earlier release's merged rows of {names}, this answer can show a hidden count."
    )
    UNKNOWN_RECORDS = (
        "The site cannot tell which records were counted in {answers} other answer(s) on these "
        "columns, since its log or its data lack that. Compare those yourself."
    )
    OWN_GROUP_FOUND = (
        "At this site, {signs}. If no other site has such records, the answer shows this site's "
        "own counts."
    )
    EMPTY_COLUMNS = (
        "This site has no value of {names}. If only one site has any, the answer shows that "
        "site's own counts."
    )
    OTHER_QUESTIONS = (
        "This site has answered or approved {questions} other question(s) on these columns. "
        "Together, the answers can reveal small counts that each alone withholds."
    )
    LOG_GAP = (
        "The site's log was repaired, and may lack an earlier answer. So the site cannot tell "
        "whether this study and an earlier one together show a small count or one site's part."
    )
    MORE_FINDINGS = (
        "{points} more point(s) do not fit here. Read them with --details before approving."
    )
    FILE_FITS = "{source} has {records:,} records, and fits."
    FILE_MISFIT = "The site's file does not fit the study, which will fail until it does: {error}"
    RELEASE_MISFIT = (
        "Data release {release} does not fit the study, which will fail until it does: {error}. A "
        "change takes effect with a refresh."
    )
    FILE_ISSUE = "{issue}"
    FILE_CHANGED = "{change}"
    REBUILT = (
        "This folder replaced an earlier one of this site, and cannot compare with what that "
        "answered. If a few records differ, comparing results shows those people's whole records."
    )
    ACCEPTED = (
        "You accepted that results without this site can show its own counts. That can cover "
        "each rerun of this study too, whichever data release it is answered from."
    )
    ANSWERED_LIVE = (
        "The site answered on these columns before it kept data releases, and its file has been "
        "written since. If a few records differ, comparing results shows those people's whole "
        "records."
    )
    READING_SETTINGS = "A site sets {keys} in {path}, not by an option."

    # What is not promised
    NO_CHECK = "Small pooled counts can be revealed."
    SMALL_TABLE = "Totals and a statistic can give away a small table's counts, and hint at others."
    CHOSEN_WEIGHTS = "The analyst chose how counts are weighed, which can spell out single cells."
    MEANS = "One mean and SD, or several, can show one person's value or a small count."
    UNGUARDED_MEANS = (
        "A mean and SD can show one person's extreme value, or how many records have each value."
    )
    RECODED_MEANS = (
        "The study's own numbers for {name!r} let a mean spell out how many records have each."
    )
    EQUATIONS = "Hidden counts, small ones too, can at times be worked out from an answer."
    MODEL_VALUES = "A model can show one person's extreme value, or the mean of a few people."
    QUANTILE_VALUES = "A median or quartile shows the exact values of one or two unnamed people."
    CURVE_TIMES = "A survival curve, or its median, can show one person's time."
    SITES_NARROWED = "Answers within or across sites can narrow down, or give, a site's own counts."
    DATA_CHECKS = "Checks on the data, or a run that stops, can show that someone has a rare value."
    RANGE_STOPS = (
        "One number outside the range of {names} stops the run, and so shows that it exists."
    )
    RANGE_ALTERS = "Beside an answer without the range of {names}, this shows the numbers outside."
    FORMULAS = "Read each formula with care: it can single out one person, despite every check."
    SMALL_SUBGROUP = "A subgroup can be one person, or differ from another study's records by one."
    SUBTRACTION = (
        "Comparing two answers can show a small count, a person's whole record or a site's table."
    )
    SHARED_COLUMN = "Two answers from {names} can show a count or a value that neither shows."
    RECORDS_LEFT_OUT = (
        "One analysis's number of records, less another's, can show that just a few are incomplete."
    )
    LIVE_FILE = (
        "The study can be repeated any number of times without a new approval. If a site's file "
        "changes between two runs, the change shows, even if it is one record."
    )
    REFRESH_UNASKED = "If you refresh the copy, the policy can let the study run on it unasked."
    OWN_GROUP = "A group, subgroup or column that only one site has shows that site's own counts."
    ABSENT_RECORDS = (
        "Compared with a study of all sites, it shows how many records the others hold. If that "
        "had the same or related columns, it can show their own tables, without their consent."
    )
    INSIDER = (
        "An analyst at a member site, or helped by one, can subtract its counts to get the others'."
    )
    MADE_UP_RECORDS = "A site can add made-up records, so that others' small counts pass the check."
    KEEPER_VERDICTS = (
        "A keeper learns where counts are small or values stand out, and can at times tell the "
        "count."
    )
    TWO_KEEPERS = "Two keepers together could work out every hidden sum, even of a single record."
    THIRD_SITE = "With three sites, any two that work together can get the third site's own counts."
    NOISY_SMALL_COUNTS = "Small counts get noise, and are not withheld. With a high ε, they show."
    NOISY_OWN_COUNTS = (
        "Noise hides a person, not a site. Answers with and without a site show its rough counts."
    )
    NOISE_REPEATS = "Repeats average the noise away, unless the policy's total-epsilon stops them."
    NOISE_COLLUDERS = "The noise is weaker if more than {sites} site(s) help the analyst."
    UNREADABLE_FILE = "The noise does not hide a malformed line or number that stops the study."

    # Only with the details
    COLLUDERS = "Up to {sites} colluding site(s) assumed."
    SETTINGS = "{release}({settings})"
    LATER_STUDIES = "Later studies on these columns will need {needs}, unless a change is accepted."

    def __call__(self, **values: object) -> "Statement":
        """Fill in the values. They are never read as a template, since an analyst chooses some."""
        return Statement(self, self.value.format(**values))


class Phrase(str):
    """A detail that is listed under the one before it, which it completes."""

    __slots__ = ()


@dataclass(frozen=True)
class Statement:
    """A sentence with its values, and the details that are shown below it on request."""

    sentence: Sentence
    text: str
    details: tuple[str, ...] = ()

    def explained(self, *details: str) -> Self:
        """Return the statement with these further details."""
        return replace(self, details=(*self.details, *details))

    @property
    def in_full(self) -> tuple[str, ...]:
        """The details in place of the sentence, if there are any."""
        return self.details or (self.text,)


_TOTALS = "the row and column totals"
_STATISTIC = "the test statistic"
_OVER_SITES = "sums of the sites' own terms"
_SMALL = "whether a count is small"
# Plain words for what is opened, by the code of its notice. Any other fact is given in full.
PLAIN_FACTS = {
    "marginals": _TOTALS,
    "merged-marginals": _TOTALS,
    "statistic": _STATISTIC,
    "merged-statistic": _STATISTIC,
    "rounded-statistic": _STATISTIC,
    "withheld-rows": "which rows are withheld",
    "merged-table": "the table of counts, with those rows merged",
    "squared-norm": "an estimate of the statistic, and how the totals moved if sites left",
    "checked-group-sizes": "the groups' sizes",
    "checked-cells": "their counts, with ranges for small ones",
    "means": "their means and SDs",
    "checked-means": "their means and SDs",
    "noisy-groups": "the groups' counts, with noise",
    "noisy-means": "their means and SDs, with noise",
    "deviations": _OVER_SITES,
    "covariances": _OVER_SITES,
    "odds": _OVER_SITES,
    "odds-terms": "sums for its interval, and how sparse the strata are",
    "crude-verdict": _SMALL,
    "trend-verdict": _SMALL,
    "strata-verdicts": "whether the strata are few, sparse or small",
    "sealed-odds": "any common odds ratio, with its error and a test of it",
    "sealed-comparison": "how many sites are compared, and their class totals",
    "model-estimates": "estimates, errors and tests",
    "model-hazards": "the test of proportional hazards",
    "model-steps": "the steps of the fit",
    "model-counts": "counts of records, sites and any events or exposure",
    "model-scales": "rough means and SDs, and which categories are empty or have one outcome",
    "numbers-of-values": "how many records have a value",
    "checked-numbers-of-values": "how many records have a value",
    "quartiles": "medians and quartiles",
    "rank-classes": "the values' unit and rough range",
    "rank-statistic": "rank tests",
    "checked-rank-statistic": "rank tests, and whether values are few or rare",
    "curves": "each curve at those times, with errors and numbers at risk",
    "curve-medians": "median survival",
    "log-rank": "the log-rank test",
    "curve-counts": "counts of records and events",
    "curve-verdicts": _SMALL,
    "curve-skips": _SMALL,
    "curve-ties": "whether ties or changed records spoil them",
    "curve-records-changed": "whether ties or changed records spoil them",
    "curve-scale": "the times' unit and rough range",
    "signs": "signs of a misread file",
    "values-held": "whether anyone has a named value",
    "compared-values-held": "whether anyone has a named value",
    "any-outside": "whether numbers are out of range",
    "any-undefined": "whether a formula ever fails",
    "records-in-all": "the number of all records",
    "coding": "how the sites' codes differ",
    "scales": "rough magnitudes of numbers",
}
