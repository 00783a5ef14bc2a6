"""Connects the page's Gradio events to handlers, with the permission check, errors and remembered values."""

import asyncio
import inspect
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast

import gradio as gr
from fastapi import Request
from gradio.block_function import BlockFunction
from gradio.events import Dependency

from modules.api.access import identity_of
from modules.contracts.errors import as_coded
from modules.contracts.users import Identity, Permission, require
from modules.serving.request_context import redact, showing_to
from modules.store.database import Database, Preferences
from modules.store.paths import UserData
from modules.store.quota import charging
from modules.webui.control_names import with_control_names
from modules.webui.markup import notice
from modules.webui.routes import File, FileTransfers, Quotas

_PERMISSION_ATTRIBUTE = "gramarye_permission"
_MISSING = object()

Updates = dict[Any, Any]  # Maps a component to its new value, or to a gr.update.
Instance = TypeVar("Instance")
Result = TypeVar("Result")
Trigger = Callable[..., Any]


@dataclass
class UiEvent:
    """What a handler gets: the user, the inputs' values as the browser sent them (unchecked), and ways to respond."""

    identity: Identity
    data: UserData  # The data folders of the user.
    page_id: str  # Identifies one browser tab until it is reloaded.
    values: Mapping[Any, Any]
    fields: Mapping[str, Any]  # The data-* attributes of the element that was clicked in a widget.
    query: Mapping[str, str]  # The query string of the page's URL.
    transfers: FileTransfers
    effects: list[tuple[str, str, object]] = field(default_factory=list)  # The calls that `run_script` has queued.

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
        """The files that were uploaded through a widget's file input."""
        return [self.transfers.take(self.user, ticket) for ticket in self.field("tickets").split()]

    def toast(self, text: str, kind: str = "note") -> None:
        """Shows a message, with a `kind` as for `notice`. gr.Info needs a queued event, and ours skip the queue."""
        self.run_script("page", "toast", {"text": redact(with_control_names(text)), "kind": kind})

    def send_download(self, file_name: str, data: bytes) -> None:
        """Has the browser download the data as a file."""
        self.run_script("page", "download", self.transfers.put(self.user, File(file_name, data)))

    def go_to(self, tab: str) -> None:
        self.run_script("tabs", "goTo", tab)

    def run_script(self, module: str, function: str, argument: object = None) -> None:
        """Has the browser call a function of `static/<module>.js` once the handler has ended."""
        self.effects.append((module, function, argument))


Handler = Callable[[UiEvent], Awaitable[Updates | None] | AsyncGenerator[Updates, None]]


class _EventFields(gr.EventData):
    """Gradio builds this for a parameter that is annotated with it, from the data that the browser's event carried."""

    def __init__(self, target: Any, data: object) -> None:
        super().__init__(target, data)
        self.fields: Mapping[str, Any] = data if isinstance(data, dict) else {}


class EventRouter:
    """Registers handlers, through `for_users` and `for_owner`. Every event of ours goes through it.

    The server keeps no Gradio session state, and Gradio checks no value, so a page that was opened before a restart
    goes on working.
    """

    def __init__(
        self, page: gr.Blocks, data: UserData, database: Database, transfers: FileTransfers, quotas: Quotas
    ) -> None:
        self._page = page
        self._data = data
        self._database = database
        self._transfers = transfers
        self._quotas = quotas
        self._hidden_column = gr.Column(visible=False)
        self._dummy_input = self.client_state()  # Gradio passes a dict of values only if there is an input.
        # All handlers share the next two components, since load time grows with components times events.
        self._effects = self.client_state()
        self._effects_id = self.client_state()  # Changes with each list of effects, even one that repeats the last.
        self._effects_id.change(
            None, self._effects, js=f"(...values) => {script('page', 'perform')}", trigger_mode="multiple"
        )
        self._remembered: dict[Any, str] = {}
        self._on_load: list[dict[str, Any]] = []
        self.for_users = partial(self._on, Permission.USER)
        self.for_owner = partial(self._on, Permission.OWNER)
        self._user = self.client_state()  # Set once the saved values are back in the controls.
        self.on_load(self._identify_user, outputs=[self._user])

    def client_state(self, value: Any = None) -> gr.JSON:
        """A hidden dict or list that the browser holds. gr.State lives on the server, and is lost at a restart."""
        with self._hidden_column:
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
    ) -> Dependency:
        """The handler returns or yields its updates. Its error is shown in `problem`, or else as a toast.

        While it runs, a repeat of the event is dropped with `trigger_mode="once"`, and deferred with "always_last".
        """

        async def steps(
            values: dict[Any, Any], data: _EventFields, request: gr.Request
        ) -> AsyncGenerator[Updates, None]:
            identity = identity_of(cast(Request, request.request).scope)  # gr.Request would copy the scope as JSON.
            user_data, page_id = self._data.of(identity.user), str(request.session_hash)
            event = UiEvent(
                identity, user_data, page_id, values, data.fields, dict(request.query_params), self._transfers
            )
            async with aclosing(self._run(permission, handler, event, problem)) as all_updates:
                while True:
                    # Gradio's queue runs each step outside the request, and so without its context variables.
                    with showing_to(identity), charging(self._quotas.of(identity)):
                        updates = await anext(all_updates, None)
                    if updates is None:
                        break
                    yield {self._effects: [], **updates}
            if event.effects:
                yield {self._effects: event.effects, self._effects_id: [secrets.token_hex(8)]}

        async def stream(values: dict[Any, Any], data: _EventFields, request: gr.Request) -> Any:
            async with aclosing(steps(values, data, request)) as all_updates:
                async for updates in all_updates:
                    yield updates
            yield {self._effects: gr.skip()}  # Gradio sends the last step twice, which would repeat its effects.

        async def respond(values: dict[Any, Any], data: _EventFields, request: gr.Request) -> Updates:
            return {key: value async for step in steps(values, data, request) for key, value in step.items()}

        is_streaming = inspect.isasyncgenfunction(handler)
        listen = partial(gr.on, triggers) if isinstance(triggers, Sequence) else triggers
        dependency: Dependency = listen(
            stream if is_streaming else respond,
            {self._dummy_input, *inputs},
            list(dict.fromkeys([self._effects, self._effects_id, *outputs, *filter(None, [problem])])),
            api_name=_api_name(handler),
            api_visibility="private",
            preprocess=False,
            queue=is_streaming,
            concurrency_limit=None,
            show_progress="hidden",
            show_progress_on=self._effects,  # Otherwise the browser walks all the outputs at every step of an event.
            trigger_mode=trigger_mode,
        )
        declare_permission(self._page.fns[dependency["id"]], permission)
        return dependency

    def on_load(
        self, handler: Handler, inputs: Iterable[Any] = (), outputs: Iterable[Any] = (), **options: Any
    ) -> None:
        """Runs the handler at page load, for any user, after the remembered values are back in their controls."""
        self._on_load.append({"handler": handler, "inputs": inputs, "outputs": outputs, **options})

    def remember(self, name: str, control: Any) -> None:
        """Saves the control's value in the user's preferences under `name`, and restores it at page load."""

        async def save(event: UiEvent) -> None:
            await self._save(event, {control: event[control]}, {})

        self._remembered[control] = name
        if not isinstance(control, gr.JSON):
            self.for_users(edit_event(control), save, [control], trigger_mode="always_last")

    def keep_window_copy(self, name: str, controls: Sequence[Any]) -> None:
        """Also keeps the controls' values in the window's sessionStorage, so that a reload restores this window's text.

        The server has only the latest text of all windows, and nothing that was typed while it was down.
        """
        inputs = [self._user, *controls]
        storing, restoring = (script("window_copy", each, f"'{name}', ...values") for each in ("store", "restore"))
        gr.on([control.change for control in controls], None, inputs, js=f"(...values) => {storing}")
        self._user.change(None, inputs, controls, js=f"(...values) => {restoring}")

    def finish(self) -> None:
        """Registers the load events. Call it once the whole page is built."""
        restoring = self.for_users(self._page.load, self._restore, outputs=self._remembered)
        for arguments in self._on_load:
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
        """Skips the values that were `shown` already, so that a default is not saved as the user's choice."""
        values = {}
        for control, update in updates.items():
            is_update = isinstance(update, dict) and update.get("__type__") == "update"
            value = update.get("value", _MISSING) if is_update else update
            if control in self._remembered and value not in (_MISSING, shown.get(control, _MISSING)):
                values[self._remembered[control]] = value
        if values:
            await asyncio.to_thread(Preferences(self._database, event.user).write, values)

    async def _identify_user(self, event: UiEvent) -> Updates:
        event.run_script("window_copy", "identify", event.user)
        return {self._user: [event.user]}

    async def _restore(self, event: UiEvent) -> Updates:
        saved = await asyncio.to_thread(Preferences(self._database, event.user).read)
        return {
            control: value_update(control, saved[name]) for control, name in self._remembered.items() if name in saved
        }


def widget(html: str = "", mount: tuple[str, str] = ("widget", "mount"), **options: Any) -> gr.HTML:
    """A gr.HTML whose elements with a data-action attribute fire its `submit` event; see static/widget.js.

    It serves where the buttons depend on the data, as in a list, or need a dialog or an upload. `mount` names another
    module and function to handle the element.
    """
    module, function = mount
    mounting = script("widget", "mountWhenLoaded", f"loading, '{function}', element, trigger")
    js_on_load = f"const loading = {_import(module)}; {mounting}"  # Both modules load at once.
    return gr.HTML(html, js_on_load=js_on_load, apply_default_css=False, **options)


def script(module: str, function: str, arguments: str = "...values") -> str:
    """Returns JavaScript that calls a function of `static/<module>.js`."""
    return f"{_import(module)}.then(m => m.{function}({arguments}))"


def _import(module: str) -> str:
    return f"import(new URL('page/static/{module}.js', document.baseURI))"


def edit_event(control: Any) -> Any:
    """The event that fires when the user edits the control.

    `input` misses pasting and deleting in a text box, and a slider's reset and clamping. Those get `change`, which also
    fires after a handler's update.
    """
    return control.change if isinstance(control, gr.Textbox | gr.Slider) else control.input


def value_update(control: Any, value: Any) -> object:
    """An update to the value that also widens a slider's range, or a dropdown's choices, to include it."""
    if isinstance(control, gr.Slider) and isinstance(value, int | float):
        return gr.update(value=value, minimum=min(control.minimum, value), maximum=max(control.maximum, value))
    if isinstance(control, gr.Dropdown) and isinstance(value, str) and all(value != c[1] for c in control.choices):
        return gr.update(value=value, choices=[*control.choices, value])
    return value


def unlocks_buttons(
    handler: Callable[[Instance, UiEvent], Coroutine[Any, Any, Result]],
) -> Callable[[Instance, UiEvent], Coroutine[Any, Any, Result]]:
    """Decorates a handler whose buttons are locked against double clicks (see static/widget.js), to unlock them."""

    @wraps(handler)
    async def handle(instance: Instance, event: UiEvent) -> Result:
        try:
            return await handler(instance, event)
        finally:
            event.run_script("widget", "unlockButtons")

    return handle


def _as_text(value: object) -> str:
    """Replaces lone surrogates, which a browser may send but UTF-8 cannot store."""
    return "" if value is None else str(value).encode(errors="replace").decode()


def declare_permission(function: BlockFunction, permission: Permission) -> None:
    """Records the permission that the handler checks. A handler with none is for the owner alone."""
    setattr(function, _PERMISSION_ATTRIBUTE, permission)


def declared_permission(function: BlockFunction) -> Permission | None:
    return getattr(function, _PERMISSION_ATTRIBUTE, None)


def _api_name(handler: Handler) -> str:
    """Names the event after its tab and its function, as in models_poll."""
    function = handler.func if isinstance(handler, partial) else handler
    return f"{function.__module__.split('.')[2]}_{function.__name__.strip('_')}"
