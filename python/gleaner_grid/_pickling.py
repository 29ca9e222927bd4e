"""Turns functions and arguments into pickles, and into keys that stay the same from run to run."""

from __future__ import annotations

import dis
import functools
import hashlib
import io
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import IO, Any, TypeVar

import cloudpickle

from ._runner import Classes

# What a code object does, and not where it was written.
MEANING = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_flags"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)
INCIDENTAL = ("__slotnames__", "__firstlineno__")
LOST_FRAME = re.compile(r'  File "<dynamic-code>", line (\d+), in (.*)\n')
TRACKING_ID = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class Pickle:
    data: bytes
    modules: frozenset[str]
    """The top-level modules that it refers to, or that its code imports."""
    classes: Classes
    """Those that it holds by value."""
    codes: list[CodeType]
    """Likewise."""


class TooLarge(Exception):
    pass


def digest(*parts: bytes | str) -> str:
    whole = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        whole.update(b"%d:" % len(data))
        whole.update(data)
    return whole.hexdigest()


@functools.lru_cache(maxsize=4096)
def imports(code: CodeType) -> frozenset[str]:
    """The top-level modules that it or the code within it imports."""
    names = (it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME")
    inner = (imports(it) for it in code.co_consts if isinstance(it, CodeType))
    return frozenset(name.partition(".")[0] for name in names if name).union(*inner)


class _Bounded(io.BytesIO):
    most: int

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.most:
            raise TooLarge
        return super().write(data)


class _Sender(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.classes: Classes = {}
        self.codes: list[CodeType] = []

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, CodeType):
            self.modules |= imports(obj)
            self.codes.append(obj)
        elif isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type) and reduced is not NotImplemented:
            self.classes[f"{obj.__module__}.{obj.__qualname__}"] = obj
        elif reduced is NotImplemented:
            self.modules.add(str(getattr(obj if callable(obj) else type(obj), "__module__", "")))
        return reduced


def pickled(value: object, most: int | None = None) -> Pickle:
    file = io.BytesIO() if most is None else _Bounded()
    vars(file).update(most=most)
    sender = _Sender(file)
    sender.dump(value)
    sender.dump(dict(sender.classes))
    modules = frozenset(name.partition(".")[0] for name in sender.modules)
    return Pickle(file.getvalue(), modules, sender.classes, sender.codes)


def with_sources(trace: str, codes: Sequence[CodeType]) -> str:
    """Gives a traceback the files and lines that code loses when it travels by value."""

    def restore(frame: re.Match[str]) -> str:
        line, name = int(frame[1]), frame[2]
        for code in codes:
            if code.co_name == name and any(line == it for _, it in dis.findlinestarts(code)):
                return traceback.format_list([(code.co_filename, line, name, None)])[0]
        return frame[0]

    return LOST_FRAME.sub(restore, trace)


class _Hasher(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out what differs between two runs of one script."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        super().__init__(self)

    def write(self, data: bytes) -> None:
        self.hash.update(data)

    def persistent_id(self, obj: Any) -> object:
        kind = type(obj)
        if kind is str:
            # Otherwise it would matter whether equal strings are one object.
            return obj.encode(errors="surrogatepass")
        if kind is set or kind is frozenset:
            return [kind.__name__, *sorted(map(key_of, obj))]
        if kind is TypeVar:
            return ("TypeVar", obj.__name__)
        if kind is CodeType:
            return tuple(getattr(obj, name, None) for name in MEANING)
        return None

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if not isinstance(obj, type) or reduced is NotImplemented or len(reduced) < 3:
            return reduced
        make, arguments, (members, slots), *rest = reduced
        arguments = [
            it for it in arguments if not (isinstance(it, str) and TRACKING_ID.fullmatch(it))
        ]
        members = {name: it for name, it in members.items() if name not in INCIDENTAL}
        return make, tuple(arguments), (members, slots), *rest


def key_of(value: object) -> str:
    """It differs for values that differ."""
    hasher = _Hasher()
    hasher.dump(value)
    return hasher.hash.hexdigest()
