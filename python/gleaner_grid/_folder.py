"""What outlives a script: the results of its calls, and notes of the units that are under way.

Each unit has one file, which is written once. So the folder needs no locks, and may lie on NFS.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ._bridge import GleanerError, log
from ._pickling import digest

# Another version has another folder.
LAYOUT = "calls-1"


@dataclass(frozen=True)
class Sent:
    name: str
    installation: str
    job: int
    index: int
    purpose: str
    keys: list[str]


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path / LAYOUT
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._path.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise GleanerError(f"cannot use {path}: {error}") from None
        # Whoever can write there can have this process run anything.
        if self._path.stat().st_uid != os.getuid():
            raise GleanerError(f"{self._path} belongs to another user")
        self._places: dict[str, tuple[Path, int, int, str]] = {}
        for file in self._path.glob("*.done"):
            try:
                self._index(file)
            except ValueError:
                log.warning("%s is damaged, so its calls run again", file)

    def _index(self, file: Path) -> None:
        with file.open("rb") as stream:
            entries, offset = json.loads(stream.readline()), stream.tell()
        for key, size, check in entries:
            self._places[key] = (file, offset, size, check)
            offset += size

    def result(self, key: str) -> bytes | None:
        if key not in self._places:
            return None
        file, offset, size, check = self._places[key]
        with file.open("rb") as stream:
            stream.seek(offset)
            data = stream.read(size)
        if digest(data) == check:
            return data
        log.warning("%s is damaged, so a call runs again", file)
        return None

    def under_way(self, installation: str) -> list[Sent]:
        notes = [Sent(**json.loads(file.read_bytes())) for file in self._path.glob("*.sent")]
        return [it for it in notes if it.installation == installation]

    def note(self, sent: Sent) -> None:
        self._write(f"{sent.name}.sent", [json.dumps(asdict(sent)).encode()])

    def finish(self, sent: Sent, results: dict[str, bytes]) -> None:
        if results:
            head = json.dumps([(key, len(data), digest(data)) for key, data in results.items()])
            self._index(self._write(f"{sent.name}.done", [f"{head}\n".encode(), *results.values()]))
        (self._path / f"{sent.name}.sent").unlink(missing_ok=True)

    def _write(self, name: str, parts: Sequence[bytes]) -> Path:
        draft = self._path / f"{name}.{os.getpid()}"
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(self._path / name)
