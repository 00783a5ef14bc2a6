"""The Extensions tab: a card for each extension, with its switch and its settings."""

import html
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import gradio as gr
from gradio.block_function import BlockFunction
from gradio.context import Context, get_render_context, set_render_context

from modules.api.access import identity_of
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import Permission, require
from modules.plugins.extension import Extension, SettingField, fields_of
from modules.plugins.hooks import failure_text
from modules.plugins.manager import ExtensionManager
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, declare, declared_permission, widget
from modules.webui.markup import render

_UNASKED_EVENTS = ("load", "tick")


# MERGED guarded_blocks: Stands between the browser and the handlers that did not go through Wiring: those of an extension's ui().  # noqa: E501


class GuardedBlocks(gr.Blocks):
    """It checks before Gradio reads a handler's inputs, since reading may fetch a URL."""

    def __init__(self, extensions: ExtensionManager, **options: Any) -> None:
        super().__init__(**options)
        self._extensions = extensions
        self._makers: dict[object, Extension] = {}  # Of handlers, and of the gr.render that makes more later.

    def adopt(self, function: BlockFunction, extension: Extension) -> None:
        declare(function, Permission.OWNER)
        function.api_visibility = "private"
        self._makers |= dict.fromkeys(filter(None, [function, function.renderable]), extension)

    async def process_api(  # type: ignore[override]
        self, block_fn: BlockFunction | int, inputs: list[Any], request: Any = None, **options: Any
    ) -> dict[str, Any]:
        function = self.fns[block_fn] if isinstance(block_fn, int) else block_fn
        process = partial(super().process_api, function, inputs, request=request, **options)
        extension = self._makers.get(function) or self._makers.get(function.rendered_in)
        if extension is None and declared_permission(function):
            return await process()
        try:
            for each in request if isinstance(request, list) else [request]:
                require(Permission.OWNER, identity_of(each.request.scope))
        except GramaryeError as error:  # A guest sees no such control, and only its load events come here.
            raise _shown(error.message, is_visible=False) from error
        return await (self._contained(extension, function, process) if extension else process())

    async def _contained(
        self, extension: Extension, function: BlockFunction, process: Callable[[], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        """A failure leaves the extension on, since it is often about what was typed."""
        if extension.status != "on":
            is_asked = not any(event in _UNASKED_EVENTS for _, event in function.targets)
            raise _shown(f"The extension {extension.name} is off. Switch it on first.", is_asked)
        before = extension.code().params
        try:
            result = await process()
            changed = {key: value for key, value in extension.code().params.items() if before.get(key) != value}
            await self._extensions.save_params(extension, changed)
            return result
        except gr.Error:
            raise
        except (Exception, SystemExit) as error:
            extension.warning = failure_text(extension.source.code, "in one of its controls", error)
            raise _shown(f"The extension {extension.name} could not do that. {extension.warning}") from error


def _shown(message: str, is_visible: bool = True) -> gr.Error:
    return gr.Error(html.escape(message, quote=False), visible=is_visible, print_exception=False)


# MERGED panels: Builds each extension's ui() into the page, or leaves no trace of it.


class Panel(NamedTuple):
    container: Any  # Hidden until the owner's page has loaded.
    version: int  # Of the code that it is bound to.


def build_panels(page: GuardedBlocks, extensions: ExtensionManager, here: gr.Column, tabs: Any) -> dict[str, Panel]:
    panels = {}
    for extension in extensions.having("ui"):
        known_blocks, known_functions = set(page.blocks), set(page.fns)
        parent = tabs if extension.params.get("is_tab") else here
        try:
            container = _build(page, extension, parent)
            _settle(page, page.blocks.keys() - known_blocks)
        except (Exception, SystemExit) as error:
            for key in page.blocks.keys() - known_blocks:
                page.blocks[key].unrender()  # type: ignore[no-untyped-call]
            for key in page.fns.keys() - known_functions:
                del page.fns[key]
            extensions.fail(extension, "in ui()", error)
        else:
            for key in page.fns.keys() - known_functions:
                page.adopt(page.fns[key], extension)
            panels[extension.name] = Panel(container, extension.version)
    return panels


def _build(page: GuardedBlocks, extension: Extension, parent: Any) -> Any:
    outer = get_render_context()
    # Gradio sends every component's first value to every browser, a guest's too.
    secrets = {field.key: field.value for field in fields_of(extension) if field.setting.is_secret}
    extension.params.update(dict.fromkeys(secrets, ""))
    set_render_context(parent)  # Not `with`, which would give the parent a new parent.
    try:
        options: dict[str, Any] = {"visible": False, "elem_id": f"extension-{extension.name}"}
        if isinstance(parent, gr.Tabs):
            container: Any = gr.Tab(extension.title, id=f"extension-{extension.name}", **options)
        else:
            container = gr.Accordion(f"{extension.title}: its own controls", open=True, **options)
        with container:
            vars(extension.module)["ui"]()
        return container
    finally:
        extension.params.update(secrets)
        set_render_context(outer)
        Context.root_block = page  # A gr.Blocks of its own that failed has cleared this.


def _settle(page: GuardedBlocks, new_ids: set[int]) -> None:
    """Does now what Gradio does when the whole page is built, where a failure would cost the page."""
    page.default_config.attach_load_events()
    for key in new_ids:
        block: Any = page.blocks[key]
        block.load_event_to_attach = None
        page.default_config.config_for_block(key, [], block)
    in_page = set(page.blocks.values())
    for function in page.fns.values():
        if not in_page.issuperset([*function.inputs, *function.outputs]):
            raise ValueError("an event uses a component that is not in the page")


# MERGED tab: The Extensions tab: a card for each extension, with its switch and its settings.


class Card(NamedTuple):
    extension: Extension
    fields: list[SettingField]
    has_panel: bool
    is_flagged: bool


class ExtensionsTab:
    def __init__(self, context: PageContext, page: GuardedBlocks) -> None:
        self._extensions, events, tab = context.services.extensions, context.events, context.tabs["extensions"]
        tabs = next(block for block in page.blocks.values() if block.elem_id == "tabs")
        self._cards = widget(elem_id="extension-cards")
        with gr.Column(elem_id="extension-panels") as panels:
            self._panels = build_panels(page, self._extensions, panels, tabs)
        containers = [panel.container for panel in self._panels.values()]
        events.for_owner(tab.select, self._open, outputs=[self._cards, *containers])
        events.for_owner(self._cards.submit, self._act, outputs=[self._cards, *containers])
        events.on_load(self._dress_page, outputs=containers)

    async def _dress_page(self, event: UiEvent) -> Updates:
        if any(each.registrations.css or each.registrations.script for each in self._extensions.running):
            looks = [
                {"name": e.name, "css": e.registrations.css, "script": e.registrations.script}
                for e in self._extensions.running
            ]
            event.run_script("extensions", "dress", looks)
        if not event.identity.is_owner:
            return {}
        if failed := [each.name for each in self._extensions.known.values() if each.status == "failed"]:
            event.toast(f"Switched off after a failure: {', '.join(failed)}. The Extensions tab says why.", "warning")
        return self._panel_updates()

    async def _open(self, event: UiEvent) -> Updates:
        await self._extensions.rescan()
        return self._show(event)

    async def _act(self, event: UiEvent) -> Updates:
        name = event.field("name")
        try:
            if event.action == "save":
                await self._extensions.configure(name, _typed_values(event))
                event.run_script("extensions", "forget", name)
                event.toast("Saved.")
            elif event.action in ("on", "off"):
                await self._extensions.switch(name, event.action == "on")
            else:
                await self._extensions.rescan()
        except GramaryeError as error:
            event.run_script("extensions", "complain", {"name": name, "text": error.message})
            return {}
        return self._show(event)

    def _show(self, event: UiEvent) -> Updates:
        extensions = self._extensions
        cards = [self._card(each) for each in sorted(extensions.known.values(), key=lambda each: each.name.lower())]
        event.run_script("extensions", "watch")
        listing = render("extensions", "cards", cards, extensions.folder, extensions.problem)
        return {self._cards: listing, **self._panel_updates()}

    def _card(self, extension: Extension) -> Card:
        fields = fields_of(extension) if extension.status == "on" else []
        return Card(
            extension, fields, self._has_panel(extension.name), extension.name in self._extensions.named_in_flags
        )

    def _has_panel(self, name: str) -> bool:
        extension, panel = self._extensions.known.get(name), self._panels.get(name)
        return bool(extension and panel and extension.status == "on" and panel.version == extension.version)

    def _panel_updates(self) -> Updates:
        return {panel.container: gr.update(visible=self._has_panel(name)) for name, panel in self._panels.items()}


def _typed_values(event: UiEvent) -> dict[str, object]:
    try:
        return dict(json.loads(event.field("values")))
    except (ValueError, TypeError, RecursionError) as error:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The settings could not be read. Reload the page.") from error
