"""Plans of the releases beyond the basic four, taken through all their rounds in clear.

Nothing is random here: every drawn word is `DRAWN`, and a site's noise is zero.
"""

import hashlib
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import msgspec
import numpy as np

from fedchi2_flwr.reading.reader import read
from fedchi2_flwr.releases.protections.blurred.blur import Blur
from fedchi2_flwr.releases.protections.noisy import noisy_counts, noisy_projection
from fedchi2_flwr.releases.rounds import OFFERS, Request, Round, Total
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.study.formula_parser import parsed_formula
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.wire import codec
from tests.wire.uploads import kept_in_clear

DRAWN = 0x9E3779B97F4A7C15
QUORUM = {"started": 3, "fewest": 3, "colluders": 0}
# Without a secret, a site would count as a virtual one, which hides less.
_SITE_SECRET = bytes(32)


@dataclass(frozen=True)
class Case:
    """A plan of one release. A site's records are a value of each column, and then a count."""

    about: str
    variables: list
    release: dict
    sites: list
    # Whether the values come from floats, whose last bits differ between machines.
    is_approximate: bool = False
    discovery: dict | None = None
    question: dict = field(default_factory=dict)
    # The columns of the sites' records, if they are not the variables.
    real_columns: tuple = ()

    @property
    def columns(self):
        return list(self.real_columns) or [variable["name"] for variable in self.variables]


def _coded(name, levels, **fields):
    return {"name": name, "levels": list(range(levels)), **fields}


def _holding(*tables):
    """Return the records of sites with these tables, whose levels are 0, 1, 2 and so on."""
    return [
        [[*map(str, cell), int(count)] for cell, count in np.ndenumerate(table) if count]
        for table in tables
    ]


def _release(tag, *tables, **fields):
    return {"type": tag, "tables": list(tables), **fields}


def _derived(name, formula, **fields):
    return {"name": name, "formula": msgspec.to_builtins(parsed_formula(formula)), **fields}


def _condition(variable, relation, *values, **fields):
    return {"variable": variable, "relation": relation, "values": list(values), **fields}


ARM = {"name": "arm", "levels": ["a", "b", "c"]}
DOSE = {"name": "dose", "numeric": True}
DOSES = [
    [["1.0000005", "a", 2], ["-0.00123456789", "a", 3], ["1", "b", 9], ["7", "c", 6], ["", "c", 1]],
    [["2.0000015", "a", 1], ["-40", "a", 4], ["0", "a", 2], ["1", "b", 8], ["2", "c", 5]],
    [["1e+14", "a", 1], ["7", "b", 2]],
]
LABELS = [
    [["Stage 10", "a", 4], ["stage 2", "b", 4], ["10", "a", 4]],
    [["STAGE 2", "a", 4], ["9.50", "a", 4], ["étape", "b", 4], ["", "b", 4]],
    [["01", "a", 4], ["only in arm c", "c", 4]],
]
SQUARE = [_coded("x", 2), _coded("y", 2)]
GRID = [_coded("x", 3), _coded("y", 3)]
LAYERED = [_coded("stratum", 2), _coded("x", 2), _coded("y", 3)]
SQUARES = _holding([[90, 140], [60, 70]], [[70, 20], [50, 55]], [[80, 50], [71, 40]])
GRIDS = _holding(
    [[9, 4, 6], [6, 7, 8], [5, 8, 0]],
    [[7, 2, 9], [5, 0, 5], [0, 8, 7]],
    [[3, 0, 4], [0] * 3, [0] * 3],
)
LAYERS = _holding([[[9, 4, 6], [6, 7, 8]], [[7, 0, 9], [5, 0, 5]]], [[[1, 2, 0], [0, 0, 3]]])
RARE_LAYERS = _holding([[[9, 5, 6], [6, 7, 8]], [[7, 2, 9], [5, 8, 5]]])
HISTOGRAMS = _holding([2, 9, 1, 14, 8], [1, 8, 3, 6, 0], [0, 4, 0, 5, 9])
# Added from the left, the withheld 0.1, 0.2 and 0.3 give 0.6000000000000001, and not 0.6.
SHARES = [[0.1, 0.15, 0.2, 0.25, 0.3]]
FINE = {"resolution": 1e-4}
CHECKED = {"min_cell": 5}
SKETCH = {"size": 3, "seed": 7}
KNOWN = [[44, 31, 28], [35, 29, 39]]
PRIVACY = {"epsilon": 4.0, "delta": 1e-6}

WARD = {"name": "ward"}
BMI = _derived(
    "bmi", "weight / (height / 100) ** 2", edges=[25, 50], range=[10, 45], outside="clip"
)
LONG_STAY = _derived("long", "days_between(came, left) > 7 or ward == 'icu'", levels=["no", "yes"])
HEIGHT = {"name": "height", "numeric": True, "range": [0, 250], "outside": "missing"}
PATIENT_COLUMNS = "weight", "height", "came", "left", "ward"
PATIENTS = [
    [
        ["60", "170", "2024-02-25", "2024-03-03", "east", 1],  # seven days, in a leap year
        ["100", "200", "2024-02-25", "2024-03-04T00:30:00+02:00", "east", 2],  # on an edge
        ["200", "150", "2024-03-31 23:59:00", "", "icu", 4],  # clipped, and long without a day
        ["80", "0", "2024-01-01", "2024-01-02", "east", 8],  # undefined
    ],
    [
        ["70", "1800", "2024-01-01", "2024-01-02", "east", 16],  # outside its range
        ["50", "160", "2024-01-01", "2024-01-20", "", 32],  # meets the alternative
        ["50", "160", "2024-04-01", "2024-04-02", "east", 64],  # too late
        ["50", "160", "2024-01-01", "2024-01-02", "day", 128],  # in a ward that is left out
    ],
]
FORMULAS = {
    "where": [
        _condition({"name": "came"}, "<=", "2024-03-31"),
        _condition(WARD, "not in", "day", "home", alternatives=[_condition(WARD, "is missing")]),
    ],
    "inputs": [HEIGHT],
}

CASES = [
    Case(
        "formulas, ranges and conditions",
        [BMI, LONG_STAY],
        _release("Cells", [0, 1]),
        PATIENTS,
        question=FORMULAS,
        real_columns=PATIENT_COLUMNS,
    ),
    Case(
        "the checks on the data, with a scale",
        [{"name": "dose", "edges": [5]}, ARM],
        _release("Cells", [0, 1]),
        [
            [["4", "a", 10], ["5", "b", 10], ["6", "c", 10]],
            [["6", "a", 10], ["8", "b", 10], ["9", "c", 10]],
            [["700", "a", 3], ["800", "b", 3]],
        ],
        question={"checks": {"records": True, "coded": []}},
    ),
    Case(
        "a Table 1 with three different numbers",
        [DOSE, ARM],
        _release("CheckedSummary", [1], [0, 1], **CHECKED),
        [
            [["0", "a", 9], ["1", "a", 6], ["2", "a", 1], ["0", "b", 9], ["1", "b", 5]],
            [["0", "c", 9], ["1", "c", 6], ["2", "c", 1], ["3", "c", 1]],
        ],
    ),
    Case(
        "discovery in a subgroup",
        [{"name": "stage"}, ARM],
        _release("Cells", [0, 1]),
        LABELS,
        discovery={"type": "Discovery", "max_levels": 20, "seed": 7},
        question={"where": [{"variable": ARM, "relation": "!=", "values": ["c"]}]},
    ),
    Case("a Table 1", [DOSE, ARM], _release("Summary", [1], [0, 1]), DOSES),
    Case(
        "a Table 1 whose second group's mean is withheld",
        [DOSE, ARM],
        _release("CheckedSummary", [1], [0, 1], **CHECKED),
        [[*DOSES[0][:1], ["3", "a", 3], *DOSES[0][2:]], *DOSES[1:]],
    ),
    Case(
        "a Table 1 with rows withheld",
        GRID,
        _release("CheckedSummary", [1], [0, 1], **CHECKED),
        _holding([[9, 4, 6], [6, 7, 8], [5, 8, 7]]),
    ),
    Case(
        "a Table 1 with a small group",
        SQUARE,
        _release("CheckedSummary", [1], [0, 1], **CHECKED),
        _holding([[9, 1], [6, 2]]),
    ),
    Case(
        "a trend",
        [_coded("x", 3, scores=[0.1, 0.3, 1.1]), _coded("y", 3)],
        _release("ScoreSum", [0, 1]),
        GRIDS,
    ),
    Case(
        "a uniform fit",
        [_coded("x", 5)],
        _release("SealedFit", [0], expected=None, **FINE),
        HISTOGRAMS,
    ),
    Case(
        "two fits with levels withheld",
        [_coded("x", 5)],
        _release("CheckedFit", [0], **CHECKED, expected=[*SHARES, [0.2] * 5], **FINE),
        _holding([3, 21, 4, 25, 2]),
    ),
    Case("sealed strata", LAYERED, _release("SealedStrata", [0, 1, 2], **FINE), LAYERS),
    Case(
        "strata that pass", LAYERED, _release("CheckedStrata", [0, 1, 2], **CHECKED, **FINE), LAYERS
    ),
    Case(
        "strata with a small cell",
        LAYERED,
        _release("CheckedStrata", [0, 1, 2], **CHECKED, **FINE),
        RARE_LAYERS,
    ),
    Case("sites as strata", GRID, _release("Strata", [0, 1]), GRIDS, is_approximate=True),
    Case("the odds", SQUARE, _release("StrataWithOdds", [0, 1]), SQUARES, is_approximate=True),
    Case(
        "the odds, from few records",
        SQUARE,
        _release("StrataWithOdds", [0, 1]),
        _holding([[9, 14], [6, 7]], [[7, 2], [5, 5]], [[8, 0], [7, 0]]),
        is_approximate=True,
    ),
    Case(
        "a sketch",
        GRID,
        _release("SealedSketch", [0, 1], **SKETCH, **FINE),
        GRIDS,
        is_approximate=True,
    ),
    Case(
        "a sketch under known marginals",
        GRID,
        _release("SealedSketch", [0, 1], **SKETCH, marginals=KNOWN, **FINE),
        GRIDS,
        is_approximate=True,
    ),
    Case(
        "a sketch under known marginals, which a site has left",
        GRID,
        _release("SealedSketch", [0, 1], **SKETCH, marginals=KNOWN, **FINE),
        GRIDS[:2],
        is_approximate=True,
    ),
    Case(
        "the paper's sketch",
        GRID,
        _release("StableSketch", [0, 1], **SKETCH),
        GRIDS,
        is_approximate=True,
    ),
    Case(
        "a noisy table",
        SQUARE,
        _release("NoisyCells", [0, 1], privacy=PRIVACY),
        SQUARES,
        question={"is_private": True},
    ),
    Case(
        "a noisy Table 1",
        [{**DOSE, "range": [-1, 5], "outside": "clip"}, ARM],
        _release("NoisySummary", [0, 1], privacy=PRIVACY),
        DOSES,
        question={"is_private": True},
    ),
    Case(
        "the paper's noisy sketch",
        GRID,
        _release("NoisyStableSketch", [0, 1], **SKETCH, privacy=PRIVACY, clip=None),
        GRIDS,
        is_approximate=True,
        question={"is_private": True},
    ),
]


def recorded(case):
    """Return the vector of a case."""
    plan = {"question": {"variables": case.variables, **case.question}, "releases": [case.release]}
    if case.discovery:
        plan["discovery"] = case.discovery
    offer = OFFERS.decode(codec.encode({"plan": plan, "quorum": QUORUM}))
    sources = [_source(case.columns, records) for records in case.sites]
    rounds = []
    request = Request()
    while True:
        current = Round(offer.plan, offer.quorum, request)
        with _without_randomness():
            values, *others = (current.contribute(source, _SITE_SECRET) for source in sources)
        for other in others:
            values.add(other)
        rounds.append(_described(current, values))
        if current.is_last:
            break
        nothing = np.zeros(0, np.int64)
        total = Total(values.plain.view(np.int64), values.sealed, nothing, [], len(sources), 3)
        request = current.following(total)
    return {
        "about": case.about,
        "approximate": case.is_approximate,
        "plan": plan,
        "columns": case.columns,
        "sites": case.sites,
        "rounds": rounds,
    }


def _source(names, records):
    rows = [values for *values, count in records for _ in range(count)]
    columns = {name: [row[place] for row in rows] for place, name in enumerate(names)}
    return RecordSource(lambda wanted: read(columns, wanted, Reading()))


def _described(current, values):
    request = msgspec.structs.asdict(current.request)
    request["announced"] = [words.hex() for words in request["announced"]]
    found = {"request": {name: value for name, value in request.items() if value}}
    if current.plan_ahead.discovery:
        # The lookup table has thousands of words.
        return found | {"sha256": hashlib.sha256(values.to_bytes()).hexdigest()}
    found["plain"] = list(map(str, values.plain.view(np.int64).tolist()))
    found["sealed"] = list(map(str, wide.to_integers(values.sealed)))
    return found | kept_in_clear(current, values)


@contextmanager
def _without_randomness():
    replacements = [
        mock.patch("secrets.randbits", lambda bits: DRAWN % 2**bits),
        mock.patch("os.urandom", lambda length: DRAWN.to_bytes(8, "little") * (length // 8)),
        mock.patch.object(Blur, "uniform", lambda _, shape: np.zeros(shape)),
        mock.patch.object(noisy_counts, "with_noise", lambda values, _: values),
        mock.patch.object(noisy_projection, "with_noise", lambda values, _: values),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        yield
