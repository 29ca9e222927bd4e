"""The modules that a call needs. The user's own travel with it, and others must be on the nodes."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import io
import os
import sys
import sysconfig
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ._pickling import digest, imports

# A larger package holds data, and stays where it is.
MOST_BYTES = 64 << 20
# The runner brings these packages.
BROUGHT = ("cloudpickle", "gleaner_grid")
ALWAYS_THERE = (*BROUGHT, "__main__", "")
INSTALLED = {"site-packages", "dist-packages"}


def zipped(files: Mapping[str, bytes]) -> bytes:
    """The same bytes for the same files."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name in sorted(files):
            file.writestr(zipfile.ZipInfo(name), files[name])
    return archive.getvalue()


def files_in(path: Path) -> list[Path]:
    """Less caches and hidden ones."""
    found = [path] if path.is_file() else []
    for folder, inner, names in os.walk(path):
        inner[:] = [it for it in inner if it[0] != "." and it != "__pycache__"]
        found += [Path(folder, it) for it in names if it[0] != "."]
    return sorted(it for it in found if it.is_file())


class Module:
    """A top-level module or package."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.archive: bytes | None = None
        """Its files, if it travels."""
        self.imports: set[str] = set()
        files = files_in(path) if self._is_own() else []
        if files and sum(it.stat().st_size for it in files) <= MOST_BYTES:
            contents = {str(it.relative_to(path.parent)): it.read_bytes() for it in files}
            self.archive = zipped(contents)
            for name, source in contents.items():
                self.imports |= _imports_of(source) if name.endswith(".py") else set()

    def _is_own(self) -> bool:
        """It is found through the script's folder or `sys.path`, and is no part of an environment."""
        root = self._path.parent
        loaded = [
            Path(it).resolve() for it in os.environ.get("PYTHONPATH", "").split(os.pathsep) if it
        ]
        return (
            INSTALLED.isdisjoint(root.parts)
            and root in [Path(it).resolve() for it in sys.path]
            and (root not in loaded or root.is_relative_to(Path.cwd()))
        )

    @functools.cached_property
    def key(self) -> str:
        """It changes with any of its code."""
        if self.archive:
            return digest(self.archive)
        starts = (f"{self._path.name}/", f"{self._path.name},")
        listed = [
            it for it in _records(self._path.parent) if it.startswith(starts) and ".pyc," not in it
        ]
        code = (it for it in files_in(self._path) if it.suffix in (".py", ".so"))
        return (
            digest(*sorted(listed)) if listed else digest(*(digest(it.read_bytes()) for it in code))
        )


class Modules:
    """Each is read once, so that all calls get the same."""

    def __init__(self) -> None:
        self._found: dict[str, Module | None] = dict.fromkeys(ALWAYS_THERE)

    def needed_by(self, names: Iterable[str]) -> dict[str, Module]:
        """With all that the user's own import, and without the standard library."""
        needed: dict[str, Module] = {}
        unseen = list(names)
        while unseen:
            name = unseen.pop()
            if name not in self._found:
                self._found[name] = _find(name)
            if name not in needed and (module := self._found[name]):
                needed[name] = module
                unseen += module.imports
        return dict(sorted(needed.items()))


def _find(name: str) -> Module | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    places = (
        [*(spec.submodule_search_locations or []), spec.has_location and spec.origin]
        if spec
        else []
    )
    if not places or not places[0]:
        return None
    path = Path(places[0]).parent.resolve() / Path(places[0]).name
    library = Path(sysconfig.get_path("stdlib")).resolve()
    is_standard = path.is_relative_to(library) and INSTALLED.isdisjoint(path.parts)
    return None if is_standard else Module(path)


def _imports_of(source: bytes) -> frozenset[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return imports(compile(source, "", "exec", dont_inherit=True))
    except (SyntaxError, ValueError):
        return frozenset()


def _records(folder: Path) -> Iterable[str]:
    """What the installers have listed there: each file with its digest."""
    for distribution in importlib.metadata.distributions(path=[str(folder)]):
        yield from (distribution.read_text("RECORD") or "").splitlines()
