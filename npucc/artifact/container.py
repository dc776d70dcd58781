"""The file itself: a stored ZIP64 whose tensors are aligned, checksummed and memory-mappable."""

from __future__ import annotations

import copy
import hashlib
import json
import mmap
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from npucc.artifact.foreign import refuse_vendor_file
from npucc.artifact.formats import FORMAT
from npucc.report import Report
from npucc_ir.diagnostics import Code, NpuccError, describe, error

if TYPE_CHECKING:  # they load NumPy and every op, which reading a report doesn't need
    from npucc.artifact.generation import Generation
    from npucc.artifact.manifest import Manifest
    from npucc.artifact.premises import Premises
    from npucc_ir.graph import Graph

M = TypeVar("M", bound=BaseModel)

MAIN_ENTRY = "forward"
GENERATION = "generation.json"

_ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ZIP64_EXTRA_BYTES = 20
_PADDING_ID = 0xD935  # the extra field that Android's zipalign pads with


def is_artifact(path: Path) -> bool:
    """Whether it is meant as one. Any file that is no SOURCE is, and gets an artifact's errors."""
    suffix = path.suffix.lower()
    return suffix == ".nxq" or (path.is_file() and suffix not in (".py", ".nir", ".onnx", ".pt2"))


def _folder(entry: int) -> str:
    return f"entries/{entry}/" if entry else ""


def member_start(contents: memoryview, info: zipfile.ZipInfo) -> int:
    lengths: tuple[int, int] = _LOCAL_HEADER.unpack_from(contents, info.header_offset)
    return info.header_offset + _LOCAL_HEADER.size + sum(lengths)


class ArtifactWriter:
    """Streams members out as they come. The same calls give the same bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._zip = zipfile.ZipFile(file, "w")
        self._by_digest: dict[bytes, str] = {}
        self._entries: list[str] = []
        self._add("format.json", json.dumps({"nxq": FORMAT}).encode())

    def __enter__(self) -> ArtifactWriter:
        return self

    def __exit__(self, *failure: object) -> None:
        self._zip.close()

    def add_tensor(self, data: memoryview) -> str:
        digest = hashlib.sha256(data).digest()
        if digest not in self._by_digest:
            self._by_digest[digest] = f"tensors/{len(self._by_digest)}"
            self._add(self._by_digest[digest], data)
        return self._by_digest[digest]

    def add_entry(
        self, name: str, graph_text: str, manifest: Manifest, report: Report, premises: Premises
    ) -> None:
        folder = _folder(len(self._entries))
        self._entries.append(name)
        self._add(f"{folder}graph.txt", graph_text.encode())
        self._add(f"{folder}manifest.json", manifest.model_dump_json().encode())
        self._add(f"{folder}report.json", report.model_dump_json().encode())
        self._add(f"{folder}premises.json", premises.model_dump_json().encode())

    def finish(self, parts: Mapping[str, bytes]) -> None:
        for name, data in {**parts, "entries.json": json.dumps(self._entries).encode()}.items():
            self._add(name, data)

    def _add(self, name: str, data: bytes | memoryview) -> None:
        info = zipfile.ZipInfo(name)  # dated 1980, like every member
        info.create_system = 3
        start = self._file.tell() + _LOCAL_HEADER.size + len(name) + 4 + _ZIP64_EXTRA_BYTES
        padding = -start % _ALIGNMENT
        info.extra = struct.pack("<HH", _PADDING_ID, padding) + bytes(padding)
        with self._zip.open(info, "w", force_zip64=True) as member:
            member.write(data)


class ArtifactFile:
    """An open artifact. Each part is read, and its checksum checked, when it is first needed.

    Its graph, manifest and report are those of one entry point: the first, or that of `entry`.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self._folder = ""
        self._views: dict[str, ArtifactFile] = {"": self}
        try:
            with zipfile.ZipFile(file) as archive:
                self._members = {info.filename: info for info in archive.infolist()}
            # A private mapping is writable, as torch wants, and never changes the file.
            self.contents = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
            raise self.damaged("it is not an .nxq file, or it is truncated") from None
        if "format.json" not in self._members:
            raise self.damaged("it is a ZIP file, but not an .nxq one")
        stated = self._json("format.json")
        if stated != {"nxq": FORMAT}:
            raise self.damaged(f"it is in format {stated}, and this npucc reads format {FORMAT}")

    @staticmethod
    def open(path: Path) -> ArtifactFile:
        refuse_vendor_file(path)
        try:
            with path.open("rb") as file:
                return ArtifactFile(file, str(path))
        except OSError as failure:
            raise error(Code.UNREADABLE_FILE, f"can't read {path}: {failure.strerror}") from None

    def damaged(self, problem: str) -> NpuccError:
        return error(
            Code.BAD_ARTIFACT, f"can't use {self.name}: {problem}", help="compile it again"
        )

    def member(self, name: str) -> memoryview:
        try:
            info = self._members[name]
            start = member_start(self.contents, info)
        except (KeyError, struct.error):
            raise self.damaged(f"its part {name} is missing") from None
        data = self.contents[start : start + info.file_size]
        if zlib.crc32(data) != info.CRC:
            raise self.damaged(f"its part {name} fails its checksum")
        return data

    @property
    def tensor_bytes(self) -> int:
        return sum(i.file_size for name, i in self._members.items() if name.startswith("tensors/"))

    @cached_property
    def entry_names(self) -> list[str]:
        names = self._json("entries.json")
        if not (isinstance(names, list) and names and all(isinstance(each, str) for each in names)):
            raise self.damaged("its list of entry points is invalid")
        return names

    def entry(self, name: str) -> ArtifactFile:
        if name not in self.entry_names:
            help = f"its entry points are {', '.join(self.entry_names)}"
            raise error(Code.BAD_OPTION, f"{self.name} has no entry point {name}", help=help)
        folder = _folder(self.entry_names.index(name))
        if folder not in self._views:
            self._views[folder] = view = copy.copy(self)
            view._folder = folder
            for part in ("report", "manifest", "graph"):
                vars(view).pop(part, None)
        return self._views[folder]

    @cached_property
    def generation(self) -> Generation | None:
        from npucc.artifact.generation import Generation

        return self._model(GENERATION, Generation) if GENERATION in self._members else None

    @cached_property
    def report(self) -> Report:
        return self._model(f"{self._folder}report.json", Report)

    @cached_property
    def manifest(self) -> Manifest:
        from npucc.artifact.manifest import Manifest

        return self._model(f"{self._folder}manifest.json", Manifest)

    @property
    def premises(self) -> Premises:
        from npucc.artifact.premises import Premises

        return self._model(f"{self._folder}premises.json", Premises)

    @property
    def graph_text(self) -> str:
        return str(self.member(f"{self._folder}graph.txt"), "utf-8", "replace")

    @cached_property
    def graph(self) -> Graph:
        from npucc_ir.text import ParseError, parse_graph

        try:
            return parse_graph(self.graph_text)
        except ParseError as failure:
            raise self.damaged(f"its graph is invalid at {failure}") from failure

    def _json(self, name: str) -> Any:
        try:
            return json.loads(bytes(self.member(name)))
        except ValueError as failure:
            raise self.damaged(f"its part {name} is not JSON") from failure

    def _model(self, name: str, model: type[M]) -> M:
        try:
            return model.model_validate(self._json(name))
        except ValidationError as failure:
            raise self.damaged(f"its part {name} is invalid: {describe(failure, 200)}") from failure


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes `path`'s place once it is whole. Until then, what was there stays."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        try:
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as failure:
        raise error(Code.WRITE_FAILED, f"can't write {path}: {failure.strerror}") from failure
