import json
from pathlib import Path

import pytest

from fedchi2_flwr import InputError
from fedchi2_flwr.journal import Journal


def test_a_journal_survives_a_crash_at_any_byte():
    journal = Journal(Path("journal.jsonl"))
    journal.append(step=1)
    first = journal.path.read_bytes()
    for cut in range(len(first)):
        journal.path.write_bytes(first + first[:cut])
        kept = [1, 1] if cut == len(first) - 1 else [1]
        assert [entry["step"] for entry in journal.entries()] == kept
        journal.append(step=2)
        assert [entry["step"] for entry in journal.entries()] == [*kept, 2]


@pytest.mark.parametrize("line", ["garbage\n", json.dumps({"format": 2}) + "\n"])
def test_a_damaged_or_newer_journal_is_refused(line):
    Path("journal.jsonl").write_text(line)
    with pytest.raises(InputError, match="line 1"):
        Journal(Path("journal.jsonl")).entries()
