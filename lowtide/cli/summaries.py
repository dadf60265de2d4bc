"""What `lowtide --help` says of a command, read from its source.

To import every command for that would load nearly all of lowtide.
"""

import ast
from functools import cache
from pathlib import Path


@cache
def summaries_in(path: str) -> dict[str, str | None]:
    """The help of each function and each Typer in a module of this package, by its name."""
    source = Path(__file__).parent.joinpath(*path.split(".")).with_suffix(".py").read_bytes()
    found: dict[str, str | None] = {}
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(
                decorator_list=[ast.Call(ast.Attribute(ast.Name(name), "callback"))]
            ) | ast.FunctionDef(name):
                found[name] = ast.get_docstring(node)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "Typer"), _, options)):
                helps = (ast.literal_eval(it.value) for it in options if it.arg == "help")
                found[name] = next(helps, None)
    return found
