"""`lowtide mcp`"""

from functools import cache
from importlib.util import find_spec
from typing import Annotated

import typer

from lowtide.base.errors import missing_extra
from lowtide.cli.context import open_service
from lowtide.cli.own_fleet import find_fleet
from lowtide.host.settings import load_settings
from lowtide.service import Service


def mcp(
    handler: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Allow only this handler and its jobs. May be repeated."),
    ] = None,
) -> None:
    """Let an agent or an editor add and follow jobs, over MCP on stdin and stdout."""
    if not find_spec("mcp"):
        raise missing_extra("`lowtide mcp`", "mcp")
    from lowtide.mcp.server import make_server  # It needs that extra.

    @cache
    def connect() -> Service:
        """Not before the first call: an editor may well be started before the fleet is."""
        find_fleet("mcp")
        return open_service(load_settings())

    make_server(connect, handler or []).run()
