"""The groups `site`, `federation` and `analyst`, which load only when they are asked for.

They bring in all that a site does, such as reading files and judging studies. An analyst's question
needs none of that, and should not wait for it.
"""

from collections.abc import MutableMapping
from functools import cache
from typing import Any

import typer
from typer.core import TyperGroup


class TopGroup(TyperGroup):
    """The `fedchi2` command. It finds its own commands without loading the groups."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """Find a command by its name."""
        return self._own.get(cmd_name) or self.commands.get(cmd_name)

    @property
    def commands(self) -> MutableMapping[str, Any]:
        """All commands, as help and suggestions list them."""
        return {**self._own, **_groups()}

    @commands.setter
    def commands(self, own: MutableMapping[str, Any]) -> None:
        self._own = own


@cache
def _groups() -> MutableMapping[str, Any]:
    from fedchi2_flwr.cli import federation_commands, rehearsal, site_commands

    federation_commands.app.command()(rehearsal.rehearse)
    app = typer.Typer()
    app.add_typer(site_commands.app, name="site")
    app.add_typer(federation_commands.app, name="federation")
    app.add_typer(federation_commands.analyst_app, name="analyst")
    return typer.main.get_group(app).commands
