"""The one way in which the page's events reach Python."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast

import gradio as gr
from fastapi import Request
from gradio.block_function import BlockFunction
from gradio.events import Dependency
from starlette.types import ASGIApp, Receive, Scope, Send

from modules.api.access import IDENTITY_KEY, identity_of
from modules.contracts.errors import as_coded
from modules.contracts.users import Identity, Permission, require
from modules.serving.request_context import redact, showing_to
from modules.store.database import Database, MeteredDatabase, Preferences
from modules.store.paths import UserData
from modules.store.quota import Quota, charging
from modules.webui.markup import notice
from modules.webui.routes import File, FileTransfers

Updates = dict[Any, Any]  # From a component to its new value, or to a gr.update.


Owner = TypeVar("Owner")
Result = TypeVar("Result")
_PERMISSION = "gramarye_permission"
Trigger = Callable[..., Any]

_NOTHING = object()


# MERGED quotas: Gives each guest a quota, and has the page's routes charge it.


class Quotas:
    def __init__(self, limit: int, data: UserData, database: MeteredDatabase) -> None:
        self._limit = limit
        self._data = data
        self._database = database
        self._by_user: dict[str, Quota] = {}

    def of(self, identity: Identity | None) -> Quota | None:
        """The owner has none, and a client with an API key can store nothing."""
        if identity is None or identity.is_owner or not identity.name:
            return None
        if (user := identity.user) not in self._by_user:
            measure_rows = partial(self._database.bytes_of, user)
            self._by_user[user] = Quota(self._limit, self._data.folders_of(user), measure_rows)
        return self._by_user[user]


class QuotaMiddleware:
    def __init__(self, app: ASGIApp, quotas: Quotas) -> None:
        self._app = app
        self._quotas = quotas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with charging(self._quotas.of(scope.get(IDENTITY_KEY))):
            await self._app(scope, receive, send)


# MERGED events: The one way in which the page's events reach Python.


# MERGED calls: What a handler is given: who asks, the controls' values, and ways to answer beside updating them.


@dataclass
class UiEvent:
    """Values come as the browser sent them, unchecked."""

    identity: Identity
    data: UserData  # The user's own.
    page_id: str  # Of one browser tab, until it is reloaded.
    values: Mapping[Any, Any]
    fields: Mapping[str, Any]  # Of the element that was clicked in a widget: its data-* attributes.
    query: Mapping[str, str]  # Of the page's address.
    transfers: FileTransfers
    effects: list[tuple[str, str, object]] = field(default_factory=list)

    @property
    def user(self) -> str:
        return self.identity.user

    def __getitem__(self, component: object) -> Any:
        return self.values[component]

    def text(self, component: object) -> str:
        return _as_text(self.values[component])

    def field(self, name: str) -> str:
        return _as_text(self.fields.get(name))

    @property
    def action(self) -> str:
        return self.field("action")

    def files(self) -> list[File]:
        """Those that were picked in a widget's file input."""
        return [self.transfers.take(self.user, ticket) for ticket in self.field("tickets").split()]

    def toast(self, text: str, kind: str = "note") -> None:
        """A passing message. `kind` is as for a notice."""
        self.run_script("page", "toast", {"text": redact(text), "kind": kind})

    def send_download(self, file_name: str, data: bytes) -> None:
        """The browser downloads it."""
        self.run_script("page", "download", self.transfers.put(self.user, File(file_name, data)))

    def go_to(self, tab: str) -> None:
        self.run_script("page", "goTo", tab)

    def run_script(self, module: str, function: str, argument: object = None) -> None:
        """Has the browser call a function of `static/<module>.js`, once the handler has ended."""
        self.effects.append((module, function, argument))


def _as_text(value: object) -> str:
    """A browser's text may hold half of a surrogate pair, which nothing can store."""
    return "" if value is None else str(value).encode(errors="replace").decode()


# MERGED presses: The server's half of static/presses.js, which makes a double click count once.


def unlocks_buttons(
    handler: Callable[[Owner, UiEvent], Coroutine[Any, Any, Result]],
) -> Callable[[Owner, UiEvent], Coroutine[Any, Any, Result]]:
    """For a method that handles guarded buttons. They work again once all its other effects have been shown."""

    @wraps(handler)
    async def handle(owner: Owner, event: UiEvent) -> Result:
        try:
            return await handler(owner, event)
        finally:
            event.run_script("presses", "release")

    return handle


# MERGED wiring: The one way in which the page's events reach Python.


Handler = Callable[[UiEvent], Awaitable[Updates | None] | AsyncGenerator[Updates, None]]


def script(module: str, function: str, arguments: str = "...values") -> str:
    """JavaScript that calls a function of `static/<module>.js`."""
    return f"import(new URL('page/static/{module}.js', document.baseURI)).then(m => m.{function}({arguments}))"


def widget(html: str = "", **options: Any) -> gr.HTML:
    """HTML of our own. Its elements with a data-action attribute fire its `submit` event; see static/widget.js."""
    return gr.HTML(html, js_on_load=script("widget", "mount", "element, trigger"), apply_default_css=False, **options)


def declare(function: BlockFunction, permission: Permission) -> None:
    """For one that checks this permission itself."""
    setattr(function, _PERMISSION, permission)


def declared_permission(function: BlockFunction) -> Permission | None:
    return getattr(function, _PERMISSION, None)


def edit_event(control: Any) -> Any:
    """The `input` event misses pasting and deleting in a text box, and a slider's reset and its cutting of a number.
    `change` also follows a handler's update."""
    return control.change if isinstance(control, gr.Textbox | gr.Slider) else control.input


def holding(control: Any, value: Any) -> object:
    """An update that also makes room for a value outside a slider's span or a list's choices."""
    if isinstance(control, gr.Slider) and isinstance(value, int | float):
        return gr.update(value=value, minimum=min(control.minimum, value), maximum=max(control.maximum, value))
    if isinstance(control, gr.Dropdown) and isinstance(value, str) and all(value != c[1] for c in control.choices):
        return gr.update(value=value, choices=[*control.choices, value])
    return value


class _EventFields(gr.EventData):
    """Gradio builds this for a parameter that is annotated with it, from the data that the browser's event carried."""

    def __init__(self, target: Any, data: object) -> None:
        super().__init__(target, data)
        self.fields: Mapping[str, Any] = data if isinstance(data, dict) else {}


def _name_of(handler: Handler) -> str:
    """Such as models_poll."""
    function = handler.func if isinstance(handler, partial) else handler
    return f"{function.__module__.split('.')[2]}_{function.__name__.strip('_')}"


class EventRouter:
    """Gradio keeps no state for us and checks no value, so a page that was opened before a restart goes on working."""

    def __init__(
        self, page: gr.Blocks, data: UserData, database: Database, transfers: FileTransfers, quotas: Quotas
    ) -> None:
        self._page = page
        self._data = data
        self._database = database
        self._transfers = transfers
        self._quotas = quotas
        self._backstage = gr.Column(visible=False)
        self._nothing = self.client_state()  # Gradio passes a dict of values only if there is at least one.
        self._saving_effects = self.client_state()  # Every component slows each of the browser's events.
        self._remembered: dict[Any, str] = {}
        self._at_load: list[dict[str, Any]] = []
        self.for_users = partial(self._on, Permission.USER)
        self.for_owner = partial(self._on, Permission.OWNER)

    def client_state(self, value: Any = None) -> gr.JSON:
        """Unseen state that the browser holds: a dict or a list."""
        with self._backstage:
            return gr.JSON(value)

    def _on(
        self,
        permission: Permission,
        triggers: Trigger | Sequence[Trigger],
        handler: Handler,
        inputs: Iterable[Any] = (),
        outputs: Iterable[Any] = (),
        *,
        problem: gr.HTML | None = None,
        trigger_mode: Literal["once", "multiple", "always_last"] = "multiple",
        effects: gr.JSON | None = None,
    ) -> Dependency:
        """The handler returns or yields its updates. Its error is shown in `problem`, or else as a passing message.

        While it runs, the same event is dropped with `repeats="once"`, and held for later with "always_last".
        """
        effects = effects or self.client_state()  # Its own, or two answers that arrive together would lose one.

        async def steps(
            values: dict[Any, Any], data: _EventFields, request: gr.Request
        ) -> AsyncGenerator[Updates, None]:
            given, query = data.fields, dict(request.query_params)
            identity = identity_of(cast(Request, request.request).scope)  # Gradio's own would copy it as JSON.
            event = UiEvent(
                identity, self._data.of(identity.user), str(request.session_hash), values, given, query, self._transfers
            )
            async with aclosing(self._run(permission, handler, event, problem)) as all_updates:
                while True:
                    # Gradio's queue runs each step outside of the request.
                    with showing_to(identity), charging(self._quotas.of(identity)):
                        updates = await anext(all_updates, None)
                    if updates is None:
                        return
                    yield {effects: event.effects, **updates}

        async def stream(values: dict[Any, Any], data: _EventFields, request: gr.Request) -> Any:
            async with aclosing(steps(values, data, request)) as all_updates:
                async for updates in all_updates:
                    yield updates

        async def answer(values: dict[Any, Any], data: _EventFields, request: gr.Request) -> Updates:
            return {key: value async for step in steps(values, data, request) for key, value in step.items()}

        is_streaming = inspect.isasyncgenfunction(handler)
        listen = partial(gr.on, triggers) if isinstance(triggers, Sequence) else triggers
        dependency: Dependency = listen(
            stream if is_streaming else answer,
            {self._nothing, *inputs},
            list(dict.fromkeys([effects, *outputs, *filter(None, [problem])])),
            api_name=_name_of(handler),
            api_visibility="private",
            preprocess=False,
            queue=is_streaming,
            concurrency_limit=None,
            show_progress="hidden",
            show_progress_on=effects,  # Or the browser visits every output so far at each step of each event.
            trigger_mode=trigger_mode,
        )
        declare(self._page.fns[dependency["id"]], permission)
        dependency.success(None, effects, js=f"(...values) => {script('page', 'perform')}")
        return dependency

    def on_load(
        self, handler: Handler, inputs: Iterable[Any] = (), outputs: Iterable[Any] = (), **options: Any
    ) -> None:
        """Runs when the remembered values are back in their controls, for every user."""
        self._at_load.append({"handler": handler, "inputs": inputs, "outputs": outputs, **options})

    def remember(self, name: str, control: Any) -> None:
        """Keeps what the user or a handler puts into the control."""

        async def save(event: UiEvent) -> None:
            await self._save(event, {control: event[control]}, {})

        self._remembered[control] = name
        if not isinstance(control, gr.JSON):
            self.for_users(
                edit_event(control), save, [control], trigger_mode="always_last", effects=self._saving_effects
            )

    def finish(self) -> None:
        """To be called when the whole page is built."""
        restoring = self.for_users(self._page.load, self._restore, outputs=self._remembered)
        for arguments in self._at_load:
            self.for_users(restoring.then, **arguments)
        restoring.then(None, js=f"(...values) => {script('page', 'start')}")

    async def _run(
        self, permission: Permission, handler: Handler, event: UiEvent, problem: gr.HTML | None
    ) -> AsyncGenerator[Updates, None]:
        cleared: Updates = {problem: ""} if problem else {}
        updates: Updates = {}
        try:
            require(permission, event.identity)
            if inspect.isasyncgenfunction(handler):
                async with aclosing(handler(event)) as steps:
                    async for step in steps:
                        updates |= step
                        yield cleared | step
            else:
                updates = await cast(Awaitable[Updates | None], handler(event)) or {}
                yield cleared | updates
            if handler != self._restore:
                await self._save(event, updates, event.values)
            yield {}
        except Exception as error:
            message = as_coded(error).message
            if problem is None:
                event.toast(message, "problem")
            yield {problem: notice(message)} if problem else {}

    async def _save(self, event: UiEvent, updates: Updates, shown: Mapping[Any, Any]) -> None:
        """What is `shown` already stays unsaved, so that a default does not pass for a choice."""
        values = {}
        for control, update in updates.items():
            is_update = isinstance(update, dict) and update.get("__type__") == "update"
            value = update.get("value", _NOTHING) if is_update else update
            if control in self._remembered and value not in (_NOTHING, shown.get(control, _NOTHING)):
                values[self._remembered[control]] = value
        if values:
            await asyncio.to_thread(Preferences(self._database, event.user).write, values)

    async def _restore(self, event: UiEvent) -> Updates:
        saved = await asyncio.to_thread(Preferences(self._database, event.user).read)
        return {control: holding(control, saved[name]) for control, name in self._remembered.items() if name in saved}
