"""What the status tells the analyst to look for is really in the site's log."""

import json
from pathlib import Path

from fedchi2_flwr.federation.status import status_of
from tests.support.consortium import Consortium
from tests.support.federation import pinning
from tests.support.tables import random_tables


def test_the_log_says_why_a_site_with_a_damaged_file_would_refuse():
    policy = 'format = 2\nrequire-approval = true\ncolumns = ["x", "y"]\n' + pinning((2, 2))
    sites = Consortium(random_tables(3, (2, 2), mean=20), policy)
    terms = sites.approve()
    approvals = Path("Chur/approvals.jsonl")
    approvals.write_bytes(b"damage\n" + approvals.read_bytes())
    statuses = {each.name: each for each in status_of(sites.analyst(), sites, terms)}
    assert "its log says why" in statuses["Chur"].reason
    last = json.loads(Path("Chur/fedchi2-log.jsonl").read_text().splitlines()[-1])
    assert "site repair" in last["detail"]
