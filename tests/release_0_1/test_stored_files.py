"""Files of the release open whole, and still act. Its study files run in test_results.py."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

from fedchi2_flwr import InputError, ProtocolError, Saffron, result_from_json
from tests.release_0_1.cases import NEXT_IN_LEDGER, command
from tests.release_0_1.comparison import differences, identical
from tests.release_0_1.deployment import DECLARED, log_every_event, run_deployed
from tests.release_0_1.workspace import RECORDED, SITES, fedchi2, lines_of, recorded

pytestmark = pytest.mark.usefixtures("inputs")

SHOWN = recorded("shown")
OLD_LOG, OLD_LEDGER = RECORDED / "site-log.jsonl", RECORDED / "ledger.jsonl"
PAIR = {"x": "smoking", "y": "cough"}
# Each refused study breaks the one rule that it is listed with.
VERDICTS = [
    (None, PAIR, None),
    (None, PAIR | {"method": "table"}, "methods"),
    ("open", PAIR, None),
    ("open", PAIR | {"method": "table", "missing": "?", "drop_undeclared": True}, None),
    ("open", PAIR | {"stratify_by_site": True}, None),
    ("open", PAIR | {"resolution": 1e-6}, None),
    ("open", PAIR | {"resolution": 1e-7}, "finest-resolution"),
    ("open", PAIR | {"y": "blood"}, "columns"),
    ("open", PAIR | {"method": "paper"}, "methods"),
    ("open", PAIR | {"max_levels": 601}, "max-levels"),
    ("open", PAIR | {"missing": "never"}, "missing"),
    ("open", {"study": DECLARED}, "variables"),
    ("pinned", {"study": DECLARED}, None),
    ("pinned", {"study": DECLARED, "y": "cough"}, "discovery"),
    ("pinned", {"study": DECLARED, "drop_undeclared": True}, "drop-undeclared"),
    ("private", {"study": DECLARED, "epsilon": 2}, None),
    ("private", {"study": DECLARED}, "require-privacy"),
    ("private", {"study": DECLARED, "epsilon": 2.5}, "max-epsilon"),
    ("private", {"study": DECLARED, "epsilon": 1, "delta": 2e-5}, "max-delta"),
]


def stored(name):
    return RECORDED / "results" / f"{name}.json"


def by_attribute(value, like):
    """Read from a result's attributes all that `like` has keys for."""
    if isinstance(like, dict):
        get = value.__getitem__ if isinstance(value, dict) else value.__getattribute__
        return {key: by_attribute(get(key), part) for key, part in like.items()}
    if isinstance(like, list):
        assert isinstance(value, tuple)
        return [by_attribute(*pair) for pair in zip(value, like, strict=True)]
    return value


def check(policy, settings):
    words = ["check", SITES[0], f"--policy policies/{policy}.toml" if policy else ""]
    for name, value in settings.items():
        flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
        words.append(flag if value is True else f"{flag} {value}")
    return fedchi2(" ".join(words))


@pytest.mark.parametrize("name", SHOWN)
def test_a_result_opens_whole(name):
    text = stored(name).read_text(encoding="utf-8")
    old, result = json.loads(text), result_from_json(text)
    # Stored prose stays as it was written, whatever later runs say.
    prose = {key: old.pop(key) for key in ("warnings", "disclosure", "bytes_up", "bytes_down")}
    assert differences(old, json.loads(result.to_json()), identical) == []
    del old["format"]
    assert by_attribute(result, old | prose) == old | prose


@pytest.mark.parametrize("name", SHOWN)
def test_a_result_prints_its_lines(name):
    lines = str(result_from_json(stored(name).read_bytes())).splitlines()
    assert [line for line in SHOWN[name]["lines"] if line not in lines] == []


@pytest.mark.parametrize("name", SHOWN)
def test_a_report_holds_the_title_conclusion_and_warnings(name, cli):
    assert cli("report", stored(name), "page.html").returncode == 0
    text = html.unescape(re.sub("<[^>]*>", "", Path("page.html").read_text(encoding="utf-8")))
    warnings = json.loads(stored(name).read_bytes())["warnings"]
    wanted = SHOWN[name]["title"], SHOWN[name]["conclusion"], *warnings
    assert [part for part in wanted if part not in text] == []


@pytest.mark.parametrize(("policy", "settings", "broken"), VERDICTS, ids=str)
def test_check_applies_a_policy(policy, settings, broken):
    finished = check(policy, settings)
    assert finished.returncode == (2 if broken else 0), finished.stderr
    assert ("policy" in finished.stderr) == bool(broken)


@pytest.mark.parametrize(("policy", "settings", "broken"), VERDICTS, ids=str)
def test_a_site_applies_a_policy(policy, settings, broken):
    if "missing" in settings:
        settings = settings | {"missing": [settings["missing"]]}
    if broken:
        with pytest.raises(ProtocolError, match="policy"):
            run_deployed(policy, **settings)
    else:
        assert run_deployed(policy, **settings).clients_finished == len(SITES)
    assert (lines_of("log0.jsonl")[-1]["event"] == "refused") == bool(broken)


def test_a_site_refuses_too_small_a_sum():
    assert check("five-sites", PAIR).returncode == 0
    with pytest.raises(ProtocolError):
        run_deployed("five-sites", **PAIR)


@pytest.mark.parametrize("too_much", [{"epsilon": 1.5}, {"epsilon": 1, "delta": 1e-5}], ids=str)
def test_an_old_log_counts_against_the_totals(too_much):
    run_deployed("private", study=DECLARED, **too_much)
    for log in Path().glob("log?.jsonl"):
        log.unlink()
    shutil.copyfile(OLD_LOG, "log0.jsonl")
    with pytest.raises(ProtocolError):
        run_deployed("private", study=DECLARED, **too_much)
    assert lines_of("log0.jsonl")[-1]["event"] == "refused"


def test_an_old_log_continues_with_what_is_left():
    shutil.copyfile(OLD_LOG, "log0.jsonl")
    assert run_deployed("private", study=DECLARED, epsilon=1).epsilon == 1
    assert Path("log0.jsonl").read_bytes().startswith(OLD_LOG.read_bytes())
    assert [e["epsilon"] for e in lines_of("log0.jsonl") if e["event"] == "spent"] == [2, 1]


def test_new_log_lines_have_the_keys_of_old_ones():
    log_every_event()
    for event in ("asked", "released", "refused", "spent"):
        old, new = (
            [set(line) for line in lines_of(log) if line["event"] == event]
            for log in (OLD_LOG, "log0.jsonl")
        )
        # The keys of a release depend on what was released.
        assert all(any(keys <= others for others in new) for keys in old), event
        assert all(set.intersection(*old) <= keys for keys in new), event


def test_a_ledger_continues_on_the_command_line():
    shutil.copyfile(OLD_LEDGER, "ledger.jsonl")
    assert differences(recorded("next_decision"), command(NEXT_IN_LEDGER)()["online"]) == []
    *earlier, last = lines_of("ledger.jsonl")
    assert earlier == lines_of(OLD_LEDGER)
    assert earlier[-1].keys() <= last.keys()


def test_a_ledger_continues_in_python_with_its_own_parameters():
    shutil.copyfile(OLD_LEDGER, "ledger.jsonl")
    with pytest.raises(InputError):
        Saffron(alpha=0.1, ledger="ledger.jsonl")
    old = recorded("next_decision")
    assert (
        differences(old, by_attribute(Saffron(ledger="ledger.jsonl").test(old["pvalue"]), old))
        == []
    )
