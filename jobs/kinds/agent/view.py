"""The files that a confined program sees.

No list of the places of logins is ever complete. So people's folders look empty, and only the tools
that are installed there are shown again.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

Access = Literal["hidden", "read", "write"]
Paths = Iterable[str | Path]

# The temporary folders and /run have the sockets through which others would act for it.
_PRIVATE = ("~", "/home", "/root", "/mnt", "/media", "/run", "/tmp", "/var/tmp")
UV_PYTHONS = "~/.local/share/uv/python"
# What PATH leads to only through a shim, or not at all.
_TOOLS = (
    *("~/.pyenv", "~/.nvm", "~/.rustup", "~/.asdf", "~/.sdkman", "~/.local/lib", "~/go/pkg"),
    *(UV_PYTHONS, "~/.local/share/mise", "~/.local/share/fnm", "~/.config/mise"),
    *("~/.tool-versions", "~/.m2/repository", "~/.cache/ms-playwright", "~/.cache/node/corepack"),
    *("~/.cargo/registry", "~/.cargo/git", "~/.volta", "~/.rbenv"),
    "/etc/resolv.conf",  # often a link into /run
)
_PATH_VARIABLES = (
    *("LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)
_LOGIN_FILES = (".env", "credentials", "credentials.toml", "credentials.json")
_MOST_LINKS = 40  # as in the kernel


class View:
    """The rule for the deepest folder counts, and for one path the latest."""

    def __init__(self, root: Access) -> None:
        self._rules: dict[Path, Access] = {Path("/"): root}
        self._links: set[Path] = set()

    def set(self, access: Access, paths: Paths) -> None:
        for path in map(os.path.expanduser, paths):
            if os.path.exists(path) and (real := _real(path)) != real.parent:
                self._rules[real] = access
                if access != "hidden":
                    self._links.update(_links_to(Path(path).absolute()))

    def hide_private_folders(self, environment: Mapping[str, str]) -> None:
        self.set("hidden", [*_PRIVATE, tempfile.gettempdir(), environment.get("HOME", "")])

    def show_tools(self, programs: Paths, environment: Mapping[str, str]) -> None:
        """Nothing in a workspace is asked, since a link there could be made to lead anywhere."""
        on_path = [*map(Path, filter(os.path.isabs, os.get_exec_path(environment)))]
        found = [*map(Path, programs), Path(sys.executable), *self._linked_from(on_path)]
        found += [*map(_real, found)]
        folders = {*on_path, *(program.parent for program in found)}
        shown = {*map(_installation, folders), *_lowtide(), *map(Path, _TOOLS)}
        for name in _PATH_VARIABLES:
            shown.update(map(Path, filter(os.path.isabs, environment.get(name, "").split(":"))))
        for path in map(Path.expanduser, (*sorted(shown), *sorted(folders), *found)):
            if self._is_only_covered(real := _real(path)):
                self.set("read", [path])
                self.set("hidden", filter(os.path.isfile, (real / name for name in _LOGIN_FILES)))
            self._links.update(_links_to(path))

    def hide_sockets(self) -> None:
        """Neither a read-only mount nor a network of its own keeps a program from these."""
        with suppress(OSError):
            listed = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
            paths = {line[line.index(" /") + 1 :] for line in listed if " /" in line}
            self.set("hidden", [p for p in paths if self._access_around(_real(p)) == "read"])

    def mounts(self) -> Iterator[str]:
        """bubblewrap's options. Sorting puts a folder before those inside it."""
        for path, access in sorted(self._rules.items())[1:]:
            if access != "hidden":
                yield from ("--bind" if access == "write" else "--ro-bind", str(path), str(path))
            elif self._access_around(path) != "hidden":
                yield from ("--tmpfs",) if path.is_dir() else ("--ro-bind", os.devnull)
                yield str(path)
            elif path.is_dir():  # A program expects its home and its TMPDIR to be there.
                yield from ("--dir", str(path))
        for link in sorted(self._links):
            if self._access_around(link) == "hidden":
                yield from ("--symlink", os.readlink(link), str(link))

    def _access_around(self, path: Path) -> Access:
        return next(self._rules[folder] for folder in path.parents if folder in self._rules)

    def _is_only_covered(self, path: Path) -> bool:
        """Whether it is hidden with a folder around it, and not for its own sake."""
        return path not in self._rules and self._access_around(path) == "hidden"

    def _linked_from(self, folders: Iterable[Path]) -> Iterator[Path]:
        """Installers such as pipx put only a link on PATH."""
        for folder in folders:
            with suppress(OSError):
                if self._is_only_covered(_real(folder)):
                    yield from filter(Path.is_symlink, folder.iterdir())


def _installation(folder: Path) -> Path:
    """All that the programs in this folder may need."""
    parts = folder.parts
    if "node_modules" in parts:
        return Path(*parts[: parts.index("node_modules") + 1])
    around = folder.parent
    is_part = any(os.path.isdir(around / name) for name in ("lib", "libexec"))
    # All sorts of programs share .local, and keep their logins there too.
    return around if is_part and folder.name == "bin" and around.name != ".local" else folder


def _lowtide() -> list[Path]:
    """For `lowtide job` and an agent's tools. In a clone, its packages are links."""
    package = Path(str(sys.modules["lowtide"].__file__)).parent
    return [Path(sys.prefix), Path(sys.base_prefix), package.parent, package, *package.iterdir()]


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _links_to(path: Path, most: int = _MOST_LINKS) -> Iterator[Path]:
    """The symbolic links on the way, which have to be made again in a folder that looks empty."""
    for step in (*path.parents, path):
        if most and os.path.islink(step):
            yield (link := _real(step.parent) / step.name)
            yield from _links_to(link.parent / os.readlink(link), most - 1)
