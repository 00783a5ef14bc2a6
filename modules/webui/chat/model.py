"""The model that answers a chat, and the models that a user may choose instead."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.models.inventory import Inventory
from modules.serving.host import ModelHost
from modules.serving.hosted_model import ModelStatus, State
from modules.serving.request_context import may_load_models, model_name

Availability = State | Literal["on_disk", "missing"]


@dataclass(frozen=True)
class ChatModel:
    """Takes the place of ModelHost wherever a chat needs its model. It never falls back to another model."""

    host: ModelHost
    name: str = ""  # The name from `stored_name`. Empty for the server's main model, whichever that is.

    def status(self) -> ModelStatus:
        """Loads nothing. The state is "no_model" while the model is not loaded."""
        if not self.name:
            return self.host.status()
        return self.host.status_of(self.name) or ModelStatus("no_model", self.name)

    async def availability(self) -> Availability:
        """Loads nothing."""
        if (state := self.status().state) != "no_model" or not self.name:
            return state
        is_on_disk = may_load_models() and self.name in await asyncio.to_thread(
            self.host.planner.listed_matches, self.name
        )
        return "on_disk" if is_on_disk else "missing"

    async def check(self) -> None:
        """Raises the error that says why the model cannot answer, without waiting for it to load."""
        if await self.availability() in ("no_model", "failed", "missing"):
            await self.find()

    async def find(self) -> tuple[str, Engine]:
        """Returns the name to store with a reply, and the engine. Loads the model if need be."""
        if not self.name:
            name, engine = await self.host.find()
            return (stored_name(status) if (status := self.host.status_of(name)) else name), engine
        if await self.availability() == "missing":
            cause = "is neither loaded nor on disk" if may_load_models() else "is not loaded"
            message = f"The model {self.name[-200:]} {cause}. Choose another at the top of the page."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
        name, engine = await self.host.find(self.status().name, is_strict=True)
        if (found := self.host.status_of(name)) and self.name in found.aliases and self.name != stored_name(found):
            message = f"{self.name} is now an alias of {stored_name(found)}. Choose a model at the top of the page."
            raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, message)
        return self.name, engine

    async def engine(self) -> Engine:
        return (await self.find())[1]

    def for_new_chat(self) -> str:
        """The model that a new chat inherits: this one if it is loaded and is not the main model, and otherwise ""."""
        status = self.status()
        return self.name if status.info and status.name != self.host.status().name else ""


@dataclass(frozen=True)
class ModelChoices:
    loaded: dict[str, ModelStatus]  # By the name that a chat stores.
    on_disk: list[str]
    # False until all file headers are read. Until then `on_disk` may list embedding models and broken ones.
    is_final: bool


async def model_choices(host: ModelHost, inventory: Inventory, *, rescans: bool) -> ModelChoices:
    """The language models that the caller can ask for."""
    statuses, listed = await host.offered()
    loaded: dict[str, ModelStatus] = {}
    for status in statuses:
        if status.purpose != "embedding":  # Two outside engines may serve the same model.
            loaded[model_name(status.name or "") if stored_name(status) in loaded else stored_name(status)] = status
    if listed and rescans:
        await inventory.refresh()
    reports = {name: inventory.reports.get(name) for name in listed if name not in loaded}
    on_disk = [
        name
        for name, report in reports.items()
        if (report.purpose == "generation" and not report.error if report else inventory.is_reading)
    ]
    return ModelChoices(loaded, on_disk, all(map(reports.get, on_disk)))


async def check_choice(host: ModelHost, inventory: Inventory, name: str) -> None:
    """Raises unless the name is one of the caller's `model_choices`."""
    await (model := ChatModel(host, name)).check()
    is_on_disk = await model.availability() == "on_disk"
    found = await inventory.report(name, {}) if is_on_disk else model.status()
    if found and found.purpose == "embedding":
        message = f"{name} is an embedding model, and writes no text. Choose another."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)


def stored_name(status: ModelStatus) -> str:
    """The name by which this user's chats find the model again, also after a restart."""
    return model_name(status.stable_name)
