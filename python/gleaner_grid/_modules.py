"""The modules that a call needs. The user's own travel with it, and others must be on the nodes."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import io
import itertools
import os
import sys
import sysconfig
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace

from ._folder import LAYOUT
from ._pickling import digest, imports

# A larger package holds data, and stays where it is.
MOST_BYTES = 64 << 20
# The runner brings these packages.
BROUGHT = ("cloudpickle", "gleaner_grid")
ALWAYS_THERE = (*BROUGHT, "__main__", "")
MOST_VALUES = 10_000
SCALARS = (int, float, complex, str, bytes, range, type(None), Enum, PurePath)
INSTALLED = {"site-packages", "dist-packages"}


def zipped(files: Mapping[str, bytes]) -> bytes:
    """The same bytes for the same files."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name in sorted(files):
            file.writestr(zipfile.ZipInfo(name), files[name])
    return archive.getvalue()


def files_in(path: Path) -> list[Path]:
    """Less hidden ones, caches and an Executor's folder."""
    found = [path] if path.is_file() else []
    for folder, inner, names in os.walk(path):
        inner[:] = [
            it
            for it in inner
            if it[0] != "." and it != "__pycache__" and not Path(folder, it, LAYOUT).exists()
        ]
        found += [Path(folder, it) for it in names if it[0] != "."]
    return sorted(it for it in found if it.is_file())


class Module:
    """A top-level module or package."""

    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path = name, path
        self.archive: bytes | None = None
        """Its files, if it travels."""
        self.imports: set[str] = set()
        files = files_in(path) if self._is_own() else []
        self._stamp, self._specs = _stamp(files), [it.__spec__ for it in self.loaded()]
        if files and sum(it.stat().st_size for it in files) <= MOST_BYTES:
            contents = {str(it.relative_to(path.parent)): it.read_bytes() for it in files}
            self.archive = zipped(contents)
            for file, source in contents.items():
                self.imports |= _imports_of(source) if file.endswith(".py") else set()

    def loaded(self) -> list[ModuleType]:
        """It and its submodules, as far as this process has imported them."""
        names = (it for it in list(sys.modules) if it.partition(".")[0] == self._name)
        return [module for it in sorted(names) if (module := sys.modules.get(it))]

    def was_reloaded(self) -> bool:
        """A script goes on with the code that it has imported, whatever becomes of the files."""
        if not self.archive:
            return False
        is_interactive = hasattr(sys, "ps1") or "IPython" in sys.modules
        is_new = any(
            it is not vars(sys.modules.get(it.name, sys)).get("__spec__")
            for it in self._specs
            if it
        )
        return (is_new or is_interactive) and _stamp(files_in(self._path)) != self._stamp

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
    """Each is read once, and again after a reload."""

    def __init__(self) -> None:
        self._found: dict[str, Module | None] = dict.fromkeys(ALWAYS_THERE)

    def needed_by(self, names: Iterable[str]) -> dict[str, Module]:
        """With all that the user's own import, and without the standard library."""
        needed: dict[str, Module] = {}
        unseen, seen = set(names), set()
        while unseen:
            seen.add(name := unseen.pop())
            if name not in self._found or ((known := self._found[name]) and known.was_reloaded()):
                self._found[name] = _find(name)
            if module := self._found[name]:
                needed[name] = module
                unseen |= module.imports - seen
        return dict(sorted(needed.items()))


def settings_of(modules: Iterable[Module]) -> dict[str, dict[str, object]]:
    """The plain variables of the user's own modules. A script may have set them, as in `config.RATE = 3`."""
    loaded = (it for module in modules if module.archive for it in module.loaded())
    return {
        module.__name__: {
            name: it
            for name, it in list(vars(module).items())
            if name[:2] != "__" and _is_plain(it)
        }
        for module in loaded
    }


def _is_plain(value: object) -> bool:
    """It holds only numbers, texts and the like, and not too many."""
    parts = [value]
    for part in parts:
        if isinstance(part, dict):
            parts += itertools.islice(itertools.chain(part, part.values()), MOST_VALUES)
        elif isinstance(part, (list, tuple, set, frozenset)):
            parts += itertools.islice(part, MOST_VALUES)
        elif isinstance(part, (Namespace, SimpleNamespace)):
            parts += vars(part).values()
        elif is_dataclass(part) and not isinstance(part, type):
            parts += (getattr(part, it.name, None) for it in fields(part))
        elif type(part).__module__ == "numpy" and getattr(part, "size", MOST_VALUES) < MOST_VALUES:
            parts.append(part.tolist())  # type: ignore[attr-defined]
        elif not isinstance(part, SCALARS):
            return False
        if len(parts) > MOST_VALUES:
            return False
    return True


def _stamp(files: Iterable[Path]) -> list[tuple[Path, int]]:
    return [(it, it.stat().st_mtime_ns) for it in files]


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
    return None if is_standard else Module(name, path)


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
