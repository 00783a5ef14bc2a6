"""The models on this machine with their inspection reports, which are read in the background and kept."""

import asyncio
import glob
import os
import sysconfig
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from cachetools import LRUCache

from loaders.registry import MMPROJ
from modules.contracts.errors import as_coded
from modules.contracts.loader import LoadSettings
from modules.isolation.sandbox import Sandbox
from modules.models.downloads.names import without_secrets
from modules.models.inspection.inspector import complete_report, read_headers
from modules.models.inspection.projector import possible_projectors
from modules.models.inspection.report import ModelReport
from modules.models.locate import GGUF_SHARD
from modules.models.planner import INSPECTION_LIMITS, Planner, inspect_in
from modules.models.settings import Values

_MEMORY_ONLY = ("ctx_size", "parallel", "threads", "gpu_layers")  # Changing these needs no new look at the files.
_MAX_KEPT_REPORTS = 4096
_MAX_WATCHED_FILES = 2000  # For each model; a typed path may be a whole disk.


@dataclass(frozen=True)
class _InspectionRequest:
    path: Path
    loader: str | None
    settings: LoadSettings
    cache_key: Hashable  # Changes with the files, the installed libraries and the settings that affect the report.


class Inventory:
    """The list of models that the Models tab shows."""

    def __init__(self, planner: Planner) -> None:
        self.reports: dict[str, ModelReport | None] = {}  # In the list's order; None until a model has been read.
        self.version = 0  # Counts the changes to `reports`.
        self._planner = planner
        self._sandbox = Sandbox(INSPECTION_LIMITS)
        self._headers: LRUCache[Hashable, ModelReport] = LRUCache(_MAX_KEPT_REPORTS)
        self._reading: asyncio.Task[None] | None = None
        self._is_outdated = False

    @property
    def is_reading(self) -> bool:
        return self._reading is not None

    async def refresh(self) -> None:
        """Returns once `reports` has the names. The reports themselves are read in the background."""
        names = await asyncio.to_thread(self._planner.available_models)
        self.reports = {name: self.reports.get(name) for name in names}
        self.version += 1
        self._is_outdated = True
        self._reading = self._reading or asyncio.create_task(self._read_all())

    async def read(self) -> dict[str, ModelReport]:
        """Refreshes the list, and waits for its reports."""
        await self.refresh()
        if self._reading:
            await asyncio.shield(self._reading)
        return {name: report for name, report in self.reports.items() if report}

    async def report(self, name: str, own_values: Values) -> ModelReport | None:
        """The report that a load with these settings would get now. None if the model is not downloaded yet."""
        try:
            if (request := await asyncio.to_thread(self._request_for, name, own_values)) is None:
                return None
            headers = self._headers.get(request.cache_key) or await self._read(request)
            return await asyncio.to_thread(complete_report, headers, self._planner.registry, request.settings)
        except Exception as error:  # One model must not keep the others from being read.
            return ModelReport(Path(without_secrets(name)), error=as_coded(error))

    async def aclose(self) -> None:
        if reading := self._reading:
            reading.cancel()
            await asyncio.wait([reading])
        await self._sandbox.aclose()

    async def _read_all(self) -> None:
        while self._is_outdated:
            self._is_outdated = False
            for name in sorted(self.reports, key=lambda name: self.reports[name] is not None):
                report = await self.report(name, {})
                if name in self.reports:
                    self.reports[name] = report
                    self.version += 1
            await self._sandbox.aclose()
        self._reading = None

    async def _read(self, request: _InspectionRequest) -> ModelReport:
        arguments = (request.path, self._planner.registry, request.loader, request.settings)
        try:
            self._headers[request.cache_key] = report = await inspect_in(self._sandbox, read_headers, *arguments)
        finally:
            if not self.is_reading:  # An idle sandbox keeps the memory of the largest tokenizer that it has read.
                await self._sandbox.aclose()
        return report

    def _request_for(self, name: str, own_values: Values) -> _InspectionRequest | None:
        # A cached model that needs trust is still found, so that the report can say so.
        if (path := self._planner.local_path(name, {})) is None:
            return None
        values = self._planner.values_for(name, own_values)
        settings, loader = self._planner.settings_for(name, values), values.get("loader")
        options = {key: value for key, value in settings.options.items() if key not in _MEMORY_ONLY}
        paths = filter(None, (path, *settings.loras, settings.draft_model))
        files = chain(*(islice(_files_of(each), _MAX_WATCHED_FILES) for each in paths))
        libraries = sysconfig.get_path("purelib")  # Installing or upgrading a package changes this folder.
        stamps = tuple(map(file_stamp, [libraries, *files, *_projector_files(path, settings)]))
        return _InspectionRequest(path, loader, settings, (loader, *options.items(), stamps))


def _files_of(path: Path) -> Iterator[str]:
    yield str(path)
    if shard := GGUF_SHARD.fullmatch(path.name):
        yield from sorted(map(str, path.parent.glob(f"{glob.escape(shard['stem'])}*")))
    stands_for_folder = path.is_file() and path.suffix.lower() not in (".gguf", "")  # Such as config.json.
    for folder, subfolders, names in os.walk(path.parent if stands_for_folder else path):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (os.path.join(folder, name) for name in (*sorted(names), *subfolders))


def _projector_files(path: Path, settings: LoadSettings) -> list[str]:
    """The possible projectors and their folders, since the other models there affect which projector is chosen."""
    found = possible_projectors(path, str(settings.options.get(MMPROJ.name, "")))
    return [str(each) for file in found for each in (file, file.parent)]


def file_stamp(path: str) -> Hashable:
    try:
        status = os.stat(path)
    except OSError as error:  # Such as a broken link, which the report will name.
        return path, error.errno
    return path, status.st_size, status.st_mtime_ns, status.st_mode
