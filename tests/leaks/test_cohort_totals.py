"""A table of one cohort opens the totals that cover a grouped table's hidden counts."""

import numpy as np
import pandas as pd
import pytest

from tests.support.findings import found
from tests.support.patients import as_files
from tests.support.protocols import Federated, only_on

# With its columns pinned, a study needs no approval in a federation either.
RULES = """min-cell = 5
methods = ["exact", "table"]
variables = { stage = ["I", "II", "IV"], died = ["no", "yes"], sex = ["f", "m"] }
"""
STAGES = ["I", "II", "IV"]
# Two patients died in stage II. Its total of 42, less the 40 survivors, would show that.
FRAME = pd.DataFrame({"stage": np.repeat(STAGES * 2, [70, 40, 50, 60, 2, 30])})
FRAME["died"] = np.repeat(["no", "yes"], [160, 92])
FRAME["sex"] = np.random.default_rng(0).choice(["f", "m"], len(FRAME))
FRAME["site"] = FRAME.index % 3
VARIABLES = {"stage": STAGES, "died": ["no", "yes"], "sex": ["f", "m"]}

WHOLE = {"analysis": "table1", "columns": ["stage"], "variables": VARIABLES}
GROUPED = WHOLE | {"y": "died"}
BOTH = WHOLE | {"analyses": [{"analysis": "table1", "y": "died"}, {"analysis": "table1"}]}


def opens_counts(result):
    return bool(np.array(result.rows[0].bounds)[..., 0].any())


def test_alone_it_needs_no_permission_and_can_be_repeated(deploy):
    sites = deploy(as_files(FRAME), RULES, approving=False)
    for _ in range(2):
        assert sites.run(**WHOLE).rows[0].counts == ((130,), (42,), (80,))
    assert not any("formulas" in entry for entry in sites.log())


def test_it_is_a_second_table_of_its_columns(deploy):
    sites = deploy(as_files(FRAME), RULES, approving=False)
    assert "the row 'stage' of the Table 1 without groups" in sites.outcome(**BOTH)
    sites.run(**GROUPED)
    assert sites.unless_approved("be in no other table") in sites.outcome(**WHOLE)


def test_where_subgroups_are_allowed_the_site_withholds_it(deploy):
    sites = deploy(as_files(FRAME), RULES + "subgroups = true", approving=False)
    assert opens_counts(sites.run(**GROUPED))
    assert not opens_counts(sites.run(**WHOLE))


@pytest.mark.slow
def test_the_grouped_table_gives_way_if_it_comes_second_or_beside_it(deploy):
    sites = deploy(as_files(FRAME), RULES + "subgroups = true", approving=False)
    grouped, whole = sites.run(**BOTH).results
    assert not (opens_counts(grouped) and opens_counts(whole))
    sites = deploy(as_files(FRAME), RULES + "subgroups = true", approving=False)
    assert opens_counts(sites.run(**WHOLE))
    assert not opens_counts(sites.run(**GROUPED))


def test_a_site_that_counts_no_missing_values_refuses_it(deploy):
    sites = deploy(as_files(FRAME), RULES + "count-excluded = false")
    assert "does not allow count-excluded" in sites.outcome(**WHOLE)


@only_on(Federated, because="stock Flower has no approvals")
def test_the_operator_is_told_what_it_opens_and_what_it_undoes(deploy):
    sites = deploy(as_files(FRAME), RULES)
    screen = sites.approval_screen(**WHOLE)
    assert "a Table 1 of 'stage', with the records as one group" in screen
    assert "formula" not in screen
    assert "(all records)" not in screen
    assert found(sites, **WHOLE) == ""
    sites.run(**GROUPED)
    assert "'stage' is in a second table" in found(sites, 1, **WHOLE)


@only_on(Federated, because="stock Flower has no approvals")
def test_the_operator_is_told_that_its_size_shows_a_few_without_a_group(deploy):
    frame = FRAME.assign(died=FRAME.died.mask(FRAME.index == 0))
    sites = deploy(as_files(frame), RULES)
    sites.run(**GROUPED)
    finding = found(sites, **WHOLE | {"columns": ["sex"]})
    assert "this study's Table 1 without groups and the Table 1 by 'died'" in finding
    assert "for lack of 'died'" in finding
