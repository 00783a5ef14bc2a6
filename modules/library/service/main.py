"""The entry point of the library's child process: runs each call as a task, and sends back its result."""

import asyncio
import json
import logging
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from loaders.registry import Registry
from modules.api.errors import invalid_body
from modules.api.grammar_check import CheckBody, report_body
from modules.cli.application import build_services
from modules.cli.flags import parse_arguments
from modules.cli.main import prepare_process
from modules.cli.terminal import wait_for_load
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.isolation.channel import Channel
from modules.isolation.child import cancel_all
from modules.library.service.extraction import ExtractArguments, extract
from modules.library.service.generation import generate_reply
from modules.library.service.training import TrainArguments, train
from modules.models.settings import validate_settings
from modules.serving.hosted_model import HostedModel, LoadRequest
from modules.serving.services import Services
from modules.store.paths import UserData

Json = dict[str, Any]

_FOLDERS = ("user_data_dir", "model_dir", "lora_dir")


class LibraryCalls:
    """The calls that a program can make, and the services and the model that they share."""

    def __init__(self, stack: AsyncExitStack, registry: Registry) -> None:
        self._stack, self._registry = stack, registry
        self._flags = parse_arguments([], registry)
        self._model: HostedModel | None = None

    async def run(self, name: str, arguments: Json, on_text: Callable[[str], None]) -> Json:
        """Runs one call. A process that has loaded no model gets only one."""
        if name == "load":
            return await self._load(arguments["model"], arguments["settings"])
        if self._model is None:
            await self._start(arguments)
        if name == "generate":
            return await generate_reply(self._services, arguments["fields"], arguments["is_raw"], on_text)
        if name == "check":
            return await self._check(CheckBody.model_validate(arguments))
        if name == "train":
            return await train(
                self._services, self._model, TrainArguments.model_validate(arguments), self._flags.verbose
            )
        return await extract(self._services, ExtractArguments.model_validate(arguments))

    async def _start(self, settings: Json) -> None:
        """Pops the settings that are not the model's, and builds the services.

        The server's list of last used models is left alone.
        """
        flags = self._flags
        flags.verbose = bool(settings.pop("verbose", False))
        for name in _FOLDERS:
            if folder := settings.pop(name, None):
                setattr(flags, name, Path(str(folder)).expanduser().absolute())
        data = UserData(flags.user_data_dir)
        self._services: Services = await build_services(self._stack, flags, self._registry, data, lambda _: None)

    async def _load(self, name: object, settings: Json) -> Json:
        if not (isinstance(name, str) and name.strip()):
            message = "Name a folder, a GGUF file, a name in the models folder or a Hugging Face id."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "model")
        await self._start(settings)
        host = self._services.host
        self._model = host.load(LoadRequest(name, validate_settings(settings, self._registry)))
        await wait_for_load(self._model)
        info = await (await host.engine()).describe()
        warnings = list(dict.fromkeys([*self._model.warnings, *info.warnings]))
        return {"name": self._model.name, "context_length": info.context_length, "warnings": warnings}

    async def _check(self, body: CheckBody) -> Json:
        constraint = body.required_constraint(self._services.data)
        report = await self._services.grammars.check(constraint, body.texts, self._services.host.engine)
        found = {
            severity: [str(each) for each in report.diagnostics if each.severity == severity]
            for severity in ("error", "warning")
        }
        return {**found, "results": report_body(constraint, report)["results"]}


def serve(channel: Channel) -> None:
    prepare_process()
    logging.getLogger("modules.serving").setLevel(logging.CRITICAL)  # The caller gets these as errors and warnings.
    asyncio.run(_serve(channel))
    os._exit(0)  # A normal exit would abort, since the reading thread holds the pipe's lock.


async def _serve(channel: Channel) -> None:
    loop, requests = asyncio.get_running_loop(), asyncio.Queue[tuple[int, str, str]]()

    def read() -> None:
        while True:
            loop.call_soon_threadsafe(requests.put_nowait, pickle.loads(channel.receive()))

    threading.Thread(target=read, daemon=True).start()
    async with AsyncExitStack() as stack:
        calls = LibraryCalls(stack, Registry())
        tasks: dict[int, asyncio.Task[None]] = {}
        while (request := await requests.get())[1] != "stop":
            call_id, name, arguments = request
            if name != "cancel":
                # A new call waits for cancelled ones, so that a job repeated after Ctrl+C finds its files unlocked.
                ending = [task for task in tasks.values() if task.cancelling()]
                tasks[call_id] = asyncio.create_task(_answer(channel, calls, ending, call_id, name, arguments))
                tasks[call_id].add_done_callback(partial(tasks.pop, call_id))
            elif task := tasks.get(call_id):
                task.cancel()
        await cancel_all(list(tasks.values()))


async def _answer(
    channel: Channel, calls: LibraryCalls, ending: list[asyncio.Task[None]], call_id: int, name: str, arguments: str
) -> None:
    def send(kind: str, value: Any) -> None:
        channel.send((call_id, kind, json.dumps(value)))

    if ending:
        await asyncio.wait(ending)
    try:
        send("result", await calls.run(name, json.loads(arguments), partial(send, "text")))
    except Exception as error:
        coded = invalid_body(error) if isinstance(error, ValidationError) else as_coded(error)
        send(
            "error", {"code": coded.code.name, "message": coded.message, "param": coded.param, "details": coded.details}
        )
