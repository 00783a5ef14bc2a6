"""Switches the server's extensions on and off, and keeps their settings and lifespans."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from modules.compat import facade
from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.extension_code import ExtensionCode
from modules.contracts.extensions import Context, State
from modules.contracts.generation import Engine, ModelInfo
from modules.contracts.loader import Purpose
from modules.contracts.users import OWNER
from modules.plugins.discovery import NEW_MARK, ExtensionSource, discover, import_script, skipped_folders
from modules.plugins.extension import REGISTRATION_HOOKS, Extension, Registrations, checked_values
from modules.plugins.hooks import call_with_accepted, failure_text, plain_items, run_hook
from modules.plugins.installer import ExtensionInstaller

logger = logging.getLogger(__name__)

_LIFESPAN_START_SECONDS = 30  # After this the server no longer waits, and the lifespan starts in the background.
_LIFESPAN_STOP_SECONDS = 10


class HostedModelStatus(Protocol):
    @property
    def name(self) -> str | None: ...

    @property
    def info(self) -> ModelInfo | None: ...

    @property
    def purpose(self) -> Purpose | None: ...


class ModelSource(Protocol):
    """The main model, or the one that a chat has chosen."""

    def status(self) -> HostedModelStatus: ...

    async def engine(self) -> Engine: ...


class HostedModels(ModelSource, Protocol):
    """What extensions need of the model host, which this package may not import."""

    def statuses(self) -> Sequence[HostedModelStatus]: ...

    async def find(self, name: str | None = None, purpose: Purpose = "generation") -> tuple[str, Engine]: ...


class SavedChoices(Protocol):
    """Stores which extensions are on, and their settings."""

    def read(self) -> tuple[list[str], dict[str, dict[str, Any]]]: ...

    def set_enabled(self, name: str, is_on: bool) -> None: ...

    def set_params(self, name: str, values: Mapping[str, Any]) -> None: ...


class ExtensionManager:
    def __init__(
        self,
        folder: Path,
        user_data_dir: Path,
        models_dir: Path,
        choices: SavedChoices,
        models: HostedModels,
        owner: str = OWNER,
    ) -> None:
        self.owner = owner  # A user id.
        self.folder = folder
        self.known: dict[str, Extension] = {}
        self.skipped: dict[str, str] = {}  # Why each skipped folder was skipped, by its name.
        self.installer = ExtensionInstaller(folder, choices.set_enabled)
        self.running: list[Extension] = []  # In the order in which their hooks run.
        self.named_in_flags: Sequence[str] = ()
        self.problem = ""  # Why the saved choices cannot be read.
        self.listeners: list[Callable[[], None]] = []  # Called when an extension is switched on or off.
        self.models = models
        self._user_data_dir = user_data_dir
        self._models_dir = models_dir
        self._choices = choices
        self._lock = asyncio.Lock()

    async def start(self, named_in_flags: Sequence[str]) -> None:
        """Never fails: the server starts whatever its extensions do."""
        self.named_in_flags = named_in_flags
        await self.rescan()
        for name, reason in self.skipped.items():
            logger.warning("%s in %s is skipped. %s", name, self.folder, reason)
        for name in named_in_flags:
            await self._clear_new_mark(name)
        for name in dict.fromkeys([*named_in_flags, *(await self._read_choices())[0]]):
            await self._switch_on(self.known.setdefault(name, Extension(_missing(name))))

    async def rescan(self) -> None:
        found = await asyncio.to_thread(discover, self.folder)
        self.skipped = await asyncio.to_thread(skipped_folders, self.folder)
        for name, source in found.items():
            if source.is_new and (old := self.known.pop(name, None)) and old.status != "off":
                self._mark_off(old)  # An older extension of this name was removed while it was on.
            self.known.setdefault(name, Extension(source)).source = source
        self.known = {name: each for name, each in self.known.items() if name in found or each.status != "off"}

    def named(self, name: str) -> Extension:
        if name not in self.known:
            raise GramaryeError(ErrorCode.NOT_FOUND, f"There is no extension named {name[:100]}. Reload the page.")
        return self.known[name]

    def having(self, *hooks: str) -> list[Extension]:
        return [extension for extension in self.running if any(map(extension.hook, hooks))]

    def grammars(self) -> dict[str, Constraint]:
        return {f"{e.name}/{name}": each for e in self.running for name, each in e.registrations.grammars.items()}

    def context(self, extension: Extension, user: str, state: State, warn: Callable[[str], None]) -> Context:
        folders = self._user_data_dir / "extension-data" / extension.name, self._user_data_dir
        return Context(
            *folders, user, state, self.models.engine, self._embedder, warn, extension.resource, self._models_dir
        )

    async def switch(self, name: str, is_on: bool) -> None:
        async with self._lock:
            await self.rescan()
            if is_on:
                await self._clear_new_mark(name)
            extension = self.named(name)
            await asyncio.to_thread(self._choices.set_enabled, name, is_on)
            if not (is_on and extension.status == "on"):
                self._mark_off(extension)
                await self._stop_lifespan(extension)
            if is_on and extension.status != "on":
                await self._switch_on(extension)

    async def update(self, name: str) -> str:
        """Returns a message for the user. A running extension restarts with its new code, and keeps its hook order."""
        outcome = await self.installer.update(name)
        async with self._lock:
            await self.rescan()
            extension, order = self.known.get(name), list(self.running)
            if extension and extension.status != "off" and extension.imported != extension.source:
                self._mark_off(extension)
                await self._stop_lifespan(extension)
                await self._switch_on(extension)
                self.running = sorted(self.running, key=[*order, extension].index)
        return outcome

    async def remove(self, name: str) -> str:
        """Returns what to tell the user."""
        await asyncio.to_thread(self.installer.folder_of, name)  # A bundled one is refused before it is switched off.
        if name in self.known:
            await self.switch(name, False)
        outcome = await self.installer.remove(name)
        self.known.pop(name, None)
        await self.rescan()
        return outcome

    async def configure(self, name: str, given: Mapping[str, object]) -> None:
        async with self._lock:
            extension = self.named(name)
            if extension.status != "on":
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"{name} is off. Switch it on first.")
            values = checked_values(extension, given)
            await self.save_params(extension, {k: v for k, v in values.items() if v != extension.params[k]})
            await self._stop_lifespan(extension)
            await self._start_lifespan(extension)

    async def save_params(self, extension: Extension, values: Mapping[str, Any]) -> None:
        if values:
            await asyncio.to_thread(self._choices.set_params, extension.name, values)
            extension.params.update(values)
            facade.publish_params(extension.name, values)

    def fail(self, extension: Extension, where: str, error: BaseException) -> str:
        """Switches the extension off until the owner retries it or the server restarts.

        Returns a message for the user.
        """
        logger.debug("The traceback of the extension %s:", extension.name, exc_info=error)
        return self.fail_with(extension, failure_text(extension.source.code, where, error))

    def fail_with(self, extension: Extension, problem: str) -> str:
        self._mark_off(extension)
        extension.status, extension.problem = "failed", problem
        message = f"The extension {extension.name} was switched off. {problem}"
        logger.warning("%s", message)
        return message

    async def aclose(self) -> None:
        self.running = []
        await asyncio.gather(*map(self._stop_lifespan, self.known.values()))

    async def _embedder(self) -> tuple[str, Engine]:
        """Unlike the API, this never falls back on a language model, whose embeddings are poor for search."""
        name, engine = await self.models.find(None, "embedding")
        if not any((model.name, model.purpose) == (name, "embedding") for model in self.models.statuses()):
            raise GramaryeError(ErrorCode.MODEL_UNLOADED, "No embedding model is loaded. Load one in the Models tab.")
        return name, engine

    async def _read_choices(self) -> tuple[list[str], dict[str, dict[str, Any]]]:
        try:
            self.problem = ""
            return await asyncio.to_thread(self._choices.read)
        except GramaryeError as error:
            logger.warning("%s", error)
            self.problem = error.message
            return [], {}

    async def _clear_new_mark(self, name: str) -> None:
        if (extension := self.known.get(name)) and extension.source.is_new:
            try:
                (self.folder / name / NEW_MARK).unlink(missing_ok=True)
            except OSError as error:
                logger.warning("%s cannot be switched on: %s", name, error)
            await self.rescan()

    async def _switch_on(self, extension: Extension) -> None:
        if not extension.source.code.module:
            not_found = f"It was not found. Put its folder, with script.py, into {self.folder}."
            self.fail_with(extension, self.skipped.get(extension.name, not_found))
            return
        where = "at import"
        try:
            if extension.imported != extension.source:
                await self._import(extension)
                where = "in setup()"
                if setup := extension.hook("setup"):
                    await run_hook(setup)
                extension.imported = extension.source
            for name, (field, check) in REGISTRATION_HOOKS.items():
                where = f"in {name}()"
                if hook := extension.hook(name):
                    extension.registrations = replace(
                        extension.registrations, **{field: check(extension, await run_hook(hook))}
                    )
        except Exception as error:
            self.fail(extension, where, error)
            return
        extension.status = "on"
        await self._start_lifespan(extension)
        if extension.status == "on":
            self.running = [*self.running, extension]
            self._notify_listeners()

    async def _import(self, extension: Extension) -> None:
        extension.module = extension.imported = None
        extension.module = await run_hook(import_script, extension.source.code)
        extension.version, extension.defaults = time.monotonic_ns(), copy.deepcopy(plain_items(extension.params))
        saved = (await self._read_choices())[1].get(extension.name, {})
        extension.params.update({key: value for key, value in saved.items() if key in extension.params})
        facade.publish_params(extension.name, extension.params)

    def _mark_off(self, extension: Extension) -> None:
        self.running = [other for other in self.running if other is not extension]
        extension.status, extension.problem, extension.warning, extension.registrations = "off", "", "", Registrations()
        extension.stop_lifespan.set()
        self._notify_listeners()

    def _notify_listeners(self) -> None:
        for listener in self.listeners:
            listener()

    async def _start_lifespan(self, extension: Extension) -> None:
        if extension.status == "on" and (lifespan := extension.hook("lifespan")):
            has_started, extension.stop_lifespan, extension.warning = asyncio.Event(), asyncio.Event(), ""
            extension.lifespan_task = asyncio.create_task(self._run_lifespan(extension, lifespan, has_started))
            extension.lifespan_task.add_done_callback(lambda _: has_started.set())
            waiting = asyncio.create_task(has_started.wait())
            await asyncio.wait([waiting], timeout=_LIFESPAN_START_SECONDS)
            waiting.cancel()

    async def _run_lifespan(
        self, extension: Extension, lifespan: Callable[..., Any], has_started: asyncio.Event
    ) -> None:
        """The same task must enter and leave the context, because of anyio's cancel scopes."""
        context = self.context(extension, self.owner, {}, partial(setattr, extension, "warning"))
        try:
            async with call_with_accepted(lifespan, context) as extension.resource:
                has_started.set()
                await extension.stop_lifespan.wait()
        except (Exception, SystemExit) as error:
            self.fail(extension, "in lifespan()", error)

    async def _stop_lifespan(self, extension: Extension) -> None:
        extension.stop_lifespan.set()
        if (task := extension.lifespan_task) and (await asyncio.wait([task], timeout=_LIFESPAN_STOP_SECONDS))[1]:
            logger.warning("The extension %s did not close in time, and is cancelled.", extension.name)
            task.cancel()
        extension.lifespan_task = None


def _missing(name: str) -> ExtensionSource:
    return ExtensionSource(ExtensionCode(name, ""), "Not found")
