"""What stored approvals, logs and site secrets rely on.

`stored_plans.json` was recorded from commit cc6886d, with one plan for each kind of release. Never
record it again: a changed digest voids an approval, and changed blur can be averaged away.

That commit used some draws at several sizes, so those terms have other draws now. Their words are
in `redrawn_blur.json`, as the upload, the place in it and the word. Never record that again either.
"""

import json
import typing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from fedchi2_flwr.releases.catalog import KnownRelease
from fedchi2_flwr.releases.fault_flags import flag_count
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.blurred.blurred_sum import Blurred
from fedchi2_flwr.releases.release import Kind
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.secagg.graph import Quorum

STORED = json.loads(Path(__file__).with_name("stored_plans.json").read_text("utf-8"))
REDRAWN = json.loads(Path(__file__).with_name("redrawn_blur.json").read_text("utf-8"))
SECRET = bytes(range(32))


class FixedCounts:
    def __init__(self, scale):
        self.scale = scale

    def for_one_round(self):
        return self

    def report_issues(self, question, coded, min_cell, ranked):
        return None

    def tables(self, question, tables):
        shapes = [question.shape_of(table) for table in tables]
        return [
            self.scale * (np.arange(np.prod(shape)) ** 2 % 11 + 3).reshape(shape) + 1
            for shape in shapes
        ]


def described(plan):
    """Return all that a site's policy, log and approval screen ask of the plan's releases."""
    question = plan.question
    facts = [
        {
            "name": release.name,
            "settings": repr(release.settings),
            "method": getattr(release, "method", None),
            "kind": getattr(release, "kind", None),
            "counts_as": release.counts_as(question),
            "precision": release.precision,
            "permissions": sorted(release.permissions(question)),
            "fewest_sites": release.fewest_sites(question),
            "equations": [release.equations(question, table) for table in release.tables],
            "withholds_rows": [release.withholds_rows(table) for table in release.tables],
        }
        for release in dict.fromkeys([*plan.releases, *plan.possible_releases])
    ]
    told = [
        [(n.code, n.values) for n in notices] for notices in (plan.reveals(), plan.tells_sites())
    ]
    return json.loads(json.dumps([facts, told]))


def blurred_uploads(plan):
    """Return one site's upload in every round, with few records and with many."""
    uploads = []
    # The blur of a comparison of sites only decides a rounding, so it takes many uploads to show.
    for scale in range(1, 30) if plan.releases[0].name == "Deviations" else (1, 40):
        request = Request()
        while True:
            current = Round(plan, Quorum(3, 3, 1), request)
            upload = current.contribute(FixedCounts(scale), SECRET).plain.view(np.int64)
            upload = upload[flag_count(plan.question) :]
            uploads.append(upload.tolist())
            if current.is_last:
                break
            request = Request(
                number=1, announced=((3 * upload + 9).astype("<i8").tobytes(),), clients=3
            )
    return uploads


def stored_plan(tag):
    return msgspec.json.decode(json.dumps(STORED[tag]["plan"]), type=Plan)


def test_every_stored_kind_of_release_is_still_known():
    assert {kind.__struct_config__.tag for kind in typing.get_args(KnownRelease)} >= set(STORED)


@pytest.mark.parametrize("tag", STORED)
def test_a_plan_keeps_its_digest(tag):
    assert stored_plan(tag).digest == STORED[tag]["digest"]


@pytest.mark.parametrize("tag", STORED)
def test_a_plan_tells_a_site_what_it_did(tag):
    facts, (opened, told) = STORED[tag]["described"]
    if tag == "CheckedSummary":
        # A Table 1 now hides single cells, where it used to merge the rows that it withheld.
        assert [code for code, _ in opened[:3]] == ["group-sizes", "withheld-rows", "merged-table"]
        opened = [["checked-group-sizes", {}], ["checked-cells", {"largest": 4}], *opened[3:]]
    assert described(stored_plan(tag)) == [facts, [opened, told]]


@pytest.mark.parametrize("tag", ["Deviations", "Strata", "StrataWithOdds"])
def test_the_same_secret_and_counts_get_the_same_blur(tag):
    uploads = blurred_uploads(stored_plan(tag))
    expected = [list(upload) for upload in STORED[tag]["uploads"]]
    for number, place, word in REDRAWN[tag]:
        expected[number][place] = word
    for upload, stored in zip(uploads, expected, strict=True):
        # Other noise would differ from about the fourth digit, and other rounding in the last.
        assert upload == pytest.approx(stored, rel=1e-8)


@pytest.mark.parametrize("tag", STORED)
def test_a_release_declares_the_protection_that_it_has(tag):
    for release in stored_plan(tag).possible_releases:
        protection = release.compose()
        # A site supplies its secret by the kind, and spends its budget by the declaration.
        assert isinstance(protection, Blurred) == (release.kind is Kind.PER_SITE_SUMS)
        assert getattr(protection, "budget", None) == release.budget
        assert getattr(protection, "min_cell", None) == release.settings.get("min_cell")
