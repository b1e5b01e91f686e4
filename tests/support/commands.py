"""The installed command, and the pages that it writes."""

import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

from fedchi2_flwr.flower.processes import quiet_environment


def fedchi2(*arguments, environment=None, timeout=300):
    """Run the installed command in a process of its own."""
    return subprocess.run(
        [str(Path(sys.executable).with_name("fedchi2")), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment or quiet_environment(),
    )


def json_of(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data
