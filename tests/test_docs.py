"""The docs' commands run as typed, their output is real, and what they point to exists.

A `sh` or `python` block of the manual runs in this process. A `text` block is part of what the
block before it printed, with … for the lines left out. A `bash` block installs something or starts
servers, so at most a slow test runs it.
"""

import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

import pytest

import fedchi2_flwr
from fedchi2_flwr import small_counts
from fedchi2_flwr.flower import processes
from fedchi2_flwr.site import policy
from tests.support import ROOT

README = ROOT / "README.md"
DOCS = ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
MANUAL = [README, *sorted({*DOCS.glob("*.md")} - {DOCS / "reference.md", DOCS / "contributing.md"})]
MOST_WORDS_IN_THE_MANUAL = 12_500
SITES = "north", "south", "east", "west"


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text("utf-8")


def blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def quoted_files(page):
    """Return the name and text of each block that follows "`name`:"."""
    return re.findall(r"`(\S+\.\w+)`:\n\n```(?:toml|csv)\n(.*?)```", read(page), re.DOTALL)


def prose(page):
    return re.sub("```.*?```", "", read(page), flags=re.DOTALL)


def anchors(page):
    headings = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def links(page):
    """Return the file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


def send_the_federation_file(cli):
    """Play the other sites and the coordinator, for a reader who has set up `north`."""
    for site in SITES[1:]:
        data = f"examples/sites/{site}.csv"
        cli("site", "init", site, "--name", site, "--data", data, "--columns", "smoking,cough")
    cards = [f"{site}/card.toml" for site in SITES]
    cli("federation", "init", "coordinator", "--address", "127.0.0.1:9443", *cards)
    shutil.copy("coordinator/federation.toml", ".")


@pytest.fixture
def follow(cli, capsys, monkeypatch):
    """Follow a page as a reader would, and return what each of its commands printed."""
    Path("examples").symlink_to(ROOT / "examples")

    def run_command(line, exit_code):
        program, *words = shlex.split(line)
        if words[:2] == ["site", "join"]:
            send_the_federation_file(cli)
        monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
        finished = cli(*(name for word in words for name in sorted(glob(word)) or [word]))
        assert (program, finished.returncode) == ("fedchi2", exit_code), (line, finished.stderr)
        return finished.stdout + finished.stderr

    def run_page(page):
        for name, text in quoted_files(page):
            if not name.startswith("examples/"):
                Path(name).write_text(text, "utf-8")
        printed = []
        namespace = {}
        fenced = re.findall(r"```(\w+)\n(.*?)```", read(page), re.DOTALL)
        for (language, text), (_, following) in zip(fenced, [*fenced[1:], ("", "")], strict=True):
            if language == "sh":
                exit_code = 2 if following.startswith("Error:") else 0
                printed += [run_command(line, exit_code) for line in text.splitlines()]
            elif language == "python" and "Federation(" not in text:
                exec(text, namespace)
                printed.append(capsys.readouterr().out)
            elif language == "text":
                excerpt = ".*".join(map(re.escape, text.split("…\n")))
                assert re.search(excerpt, printed[-1], re.DOTALL), f"{text}\n{printed[-1]}"
        return printed

    return run_page


@each([page for page in MANUAL if blocks(read(page), "(?:sh|python)")])
def test_commands_run_as_typed_and_print_what_the_page_shows(page, follow):
    assert follow(page)


def test_the_tutorial_gives_the_table_in_the_readme(follow):
    *_, within_strata, in_subgroup, from_python = follow(DOCS / "tutorial.md")
    table = read(Path("table1.md"))
    assert table in read(README)
    assert table in from_python
    assert "Odds ratio (log scale)" in read(Path("report.html"))
    for text in (within_strata, in_subgroup):
        assert float(re.search(r"p-value +(\S+)", text)[1]) < 0.001


@pytest.mark.flower
@pytest.mark.slow
def test_the_coordinators_and_the_analysts_commands_run_as_typed():
    setting_up, changing = read(DOCS / "coordinators.md").split("## Change the members")
    _rehearsal, *set_up = blocks(setting_up, "bash")
    asking = read(DOCS / "analysts.md").split("## Ask real sites")[1]
    in_python = [shlex.join([sys.executable, "-c", code]) for code in blocks(asking, "python")]
    steps = ["set -e", *set_up, *blocks(asking, "bash"), *in_python, *blocks(changing, "bash")]
    script = "\n".join(steps).replace("9443", str(processes.free_port()))
    with processes.private_home() as (home, environment), (home / "log").open("wb") as log:
        with processes.running(["bash", "-c", script], environment, ROOT, log) as shell:
            assert shell.wait(timeout=600) == 0, read(home / "log")
        result = json.loads(read(home / "hospitals" / "result.json"))
    # From scipy.stats.chi2_contingency([[253, 66], [127, 49], [89, 68]]), the pooled table.
    assert result["statistic"] == pytest.approx(26.6768, abs=2e-4)


def python(*arguments):
    """Run on the copy of the package in the working folder."""
    environment = os.environ | {"PYTHONPATH": str(Path.cwd()), "PYTHONUTF8": "1"}
    finished = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8"
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def source_edits(page):
    """Return the file, language and text of each new file and each diff on a page."""
    return re.findall(r"`(\S+\.(?:py|md))`:\n\n```(python|diff)\n(.*?)```", read(page), re.DOTALL)


def patched(text, diff):
    """Add the lines marked with +. The other lines of each hunk say where."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        assert text.count(before) == 1, before
        text = text.replace(before, "".join(line[1:] for line in lines))
    return text


@pytest.mark.slow
def test_the_recipe_adds_an_analysis_that_passes_its_own_tests():
    for folder in ("fedchi2_flwr", "scripts", "docs", "simulations", "tests"):
        unneeded = shutil.ignore_patterns("__pycache__", "recorded")
        shutil.copytree(ROOT / folder, folder, ignore=unneeded)
    shutil.copy(ROOT / "pyproject.toml", ".")

    page = DOCS / "contributing.md"
    edits = source_edits(page)
    assert len(edits) == len(blocks(read(page), "(?:python|diff)"))
    for name, language, text in edits:
        path = Path(name)
        path.write_text(patched(read(path), text) if language == "diff" else text, "utf-8")
    python("scripts/generate.py")
    assert "`sign`" in read(Path("docs/reference.md"))

    edited = [name for name, _, _ in edits if name.endswith(".py")]
    python("-m", "ruff", "check", *edited)
    python("-m", "ruff", "format", "--check", *edited)
    guards = "tests/releases/test_catalog.py", "tests/wire/test_pages.py"
    python("-m", "pytest", "tests/analyses/test_sign.py", *guards)


@each(PAGES)
def test_links_lead_to_one_place(page):
    assert len(set(anchors(page))) == len(anchors(page))
    assert not [target for target, _ in links(page) if not target.exists()]
    sections = [(target, anchor) for target, anchor in links(page) if anchor]
    assert not [(target, anchor) for target, anchor in sections if anchor not in anchors(target)]


def test_every_page_is_listed_in_the_readme_or_the_reference():
    listed = {target for page in (README, DOCS / "reference.md") for target, _ in links(page)}
    assert not {*PAGES} - listed - {README}


@each(PAGES)
def test_named_files_exist_and_are_quoted_whole(page):
    names = re.findall(r"\b(?:tests|examples|configs|simulations)/[\w./-]*\w", read(page))
    created = {name for name, language, _ in source_edits(page) if language == "python"}
    assert not [name for name in names if name not in created and not (ROOT / name).exists()]
    for name, text in quoted_files(page):
        if name.startswith("examples/"):
            assert read(ROOT / name) == text


def test_the_pages_that_the_source_names_exist():
    folders = "fedchi2_flwr", "simulations", "examples"
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for source in [*sources, *ROOT.glob("examples/**/*.toml"), ROOT / "pyproject.toml"]:
        for name, anchor in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", read(source)):
            assert (ROOT / name).exists(), source
            assert not anchor or anchor in anchors(ROOT / name), source


def test_the_commands_beside_the_figures_exist():
    text = read(DOCS / "internals" / "results.md")
    programs = {"reproduce": "reproduce.py", "benchmarks": "benchmarks/__main__.py"}
    for program, parts in re.findall(r"simulations\.(\w+) --only ([\w -]+)", text):
        source = read(ROOT / "simulations" / programs[program])
        assert not [part for part in parts.split() if f'"{part}":' not in source]
    tests = "".join(map(read, (ROOT / "tests").rglob("test_*.py")))
    assert not [
        name for name in re.findall(r"pytest -k (\w+)", text) if f"def {name}(" not in tests
    ]


def test_the_manual_stays_short():
    assert sum(len(read(page).split()) for page in MANUAL) <= MOST_WORDS_IN_THE_MANUAL


def test_the_limits_name_every_way_in_which_the_product_says_a_small_count_can_show():
    text = read(DOCS / "privacy.md").lower()
    assert not [gap.phrase for gap in small_counts.LEAKS if gap.phrase.lower() not in text]


def test_the_reference_has_every_policy_key_and_public_name():
    keys = [key.replace("_", "-") for key in policy.KEYS]
    assert not [key for key in keys if f"`{key}`" not in read(DOCS / "reference" / "policy.md")]
    names = [name for name in fedchi2_flwr.__all__ if not name.startswith("__")]
    assert not [name for name in names if f"`{name}`" not in read(DOCS / "reference.md")]
