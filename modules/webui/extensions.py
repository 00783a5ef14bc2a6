"""The Extensions tab, and the Gradio controls that extensions build in their ui()."""

import asyncio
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
from modules.plugins.installer import RIGHTS_WARNING, GitOrigin
from modules.plugins.manager import ExtensionManager
from modules.plugins.requirements import RequirementLine, install_command, read_requirements
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, declare_permission, declared_permission, widget
from modules.webui.markup import render

_AUTOMATIC_EVENTS = ("load", "tick")
_NO_AUTH = (
    "With --no-auth everyone is the owner, so this page does not install, update or remove extensions. "
    "Use the “extension” subcommand on the server."
)


class _Panel(NamedTuple):
    """The controls that one extension's ui() built."""

    container: Any  # Hidden until the owner's page has loaded.
    version: int  # The version of the extension's code that built it.


class _Card(NamedTuple):
    extension: Extension
    fields: list[SettingField]
    has_panel: bool
    is_flagged: bool
    is_removable: bool
    origin: GitOrigin | None
    requirements: list[RequirementLine]
    install_command: str  # Empty if the requirements are met.


class GuardedBlocks(gr.Blocks):
    """Blocks that let only the owner call a handler that did not go through EventRouter, such as an extension's.

    This closes a hole: Gradio runs any handler for any logged-in user, even a hidden one, so a guest could run an
    extension's code. Wrapping the function is not enough, since Gradio reads the inputs first, and that may fetch a
    URL. tests/plugins/test_ui_handlers.py fails if Gradio stops calling `process_api`.
    """

    def __init__(self, extensions: ExtensionManager, **options: Any) -> None:
        super().__init__(**options)
        self._extensions = extensions
        self._extension_of: dict[object, Extension] = {}  # Keyed by handler, or by the gr.render that will make more.

    def guard(self, function: BlockFunction, extension: Extension) -> None:
        declare_permission(function, Permission.OWNER)
        function.api_visibility = "private"
        self._extension_of |= dict.fromkeys(filter(None, [function, function.renderable]), extension)

    async def process_api(  # type: ignore[override]
        self, block_fn: BlockFunction | int, inputs: list[Any], request: Any = None, **options: Any
    ) -> dict[str, Any]:
        function = self.fns[block_fn] if isinstance(block_fn, int) else block_fn
        process = partial(super().process_api, function, inputs, request=request, **options)
        extension = self._extension_of.get(function) or self._extension_of.get(function.rendered_in)
        if extension is None and declared_permission(function):
            return await process()
        try:
            for each in request if isinstance(request, list) else [request]:
                require(Permission.OWNER, identity_of(each.request.scope))
        except GramaryeError as error:
            # The error is not shown: a guest cannot see these controls, but their browser still sends the load events.
            raise _gradio_error(error.message, is_visible=False) from error
        return await (self._run_for_extension(extension, function, process) if extension else process())

    async def _run_for_extension(
        self, extension: Extension, function: BlockFunction, process: Callable[[], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any]:
        """Saves the params that the handler changed. A failure leaves the extension on: it may be just bad input."""
        if extension.status != "on":
            is_user_action = not any(event in _AUTOMATIC_EVENTS for _, event in function.targets)
            raise _gradio_error(f"The extension {extension.name} is off. Switch it on first.", is_user_action)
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
            raise _gradio_error(f"The extension {extension.name} could not do that. {extension.warning}") from error


class ExtensionsTab:
    def __init__(self, context: PageContext, page: GuardedBlocks, may_install: bool) -> None:
        self._may_install = may_install
        self._extensions, events, tab = context.services.extensions, context.events, context.tabs["extensions"]
        tabs = next(block for block in page.blocks.values() if block.elem_id == "tabs")
        # The cards are HTML: extensions come and go, but Gradio's controls are fixed once the page is built.
        self._cards = widget(elem_id="extension-cards")
        with gr.Column(elem_id="extension-panels") as panels:
            self._panels = _build_panels(page, self._extensions, panels, tabs)
        containers = [panel.container for panel in self._panels.values()]
        events.for_owner(tab.select, self._open, outputs=[self._cards, *containers])
        events.for_owner(self._cards.submit, self._act, outputs=[self._cards, *containers])
        events.on_load(self._load_assets, outputs=containers)

    async def _load_assets(self, event: UiEvent) -> Updates:
        registrations = {each.name: each.registrations for each in self._extensions.running}
        assets = [{"name": name, "css": each.css, "script": each.script} for name, each in registrations.items()]
        if any(each["css"] or each["script"] for each in assets):
            event.run_script("extensions", "loadAssets", assets)
        if not event.identity.is_owner:
            return {}
        if failed := [each.name for each in self._extensions.known.values() if each.status == "failed"]:
            event.toast(f"Switched off after a failure: {', '.join(failed)}. The Extensions tab says why.", "warning")
        return self._panel_updates()

    async def _open(self, event: UiEvent) -> Updates:
        await self._extensions.rescan()
        return await self._show(event)

    async def _act(self, event: UiEvent) -> Updates:
        name = event.field("name")
        try:
            if event.action == "save":
                await self._extensions.configure(name, _submitted_values(event))
                event.run_script("extensions", "clearDraft", name)
                event.toast("Saved.")
            elif event.action in ("on", "off"):
                await self._extensions.switch(name, event.action == "on")
            elif event.action in ("install", "update", "remove"):
                await self._change_files(event, name)
            else:
                await self._extensions.rescan()
        except GramaryeError as error:
            event.run_script("extensions", "showError", {"name": name, "text": error.message})
            return {}
        return await self._show(event)

    async def _change_files(self, event: UiEvent, name: str) -> None:
        if not self._may_install:
            raise GramaryeError(ErrorCode.FORBIDDEN, _NO_AUTH)
        if event.action == "install":
            values = _submitted_values(event)
            name = await self._extensions.installer.install(str(values.get("url", "")), str(values.get("name", "")))
            await self._extensions.rescan()
            event.run_script("extensions", "showInstalled", name)
        elif event.action == "update":
            event.toast(await self._extensions.update(name))
        else:
            outcome = await self._extensions.remove(name)
            event.run_script("extensions", "showRemoved", {"name": name, "text": outcome})

    async def _show(self, event: UiEvent) -> Updates:
        extensions = self._extensions
        ordered = sorted(extensions.known.values(), key=lambda each: each.name.lower())
        cards = await asyncio.gather(*map(self._card, ordered))
        event.run_script("extensions", "watch")
        refusal = "" if self._may_install else _NO_AUTH
        listing = render("extensions", "cards", cards, extensions, RIGHTS_WARNING, refusal)
        return {self._cards: listing, **self._panel_updates()}

    async def _card(self, extension: Extension) -> _Card:
        folder = extension.source.code.folder
        requirements = await asyncio.to_thread(read_requirements, folder)
        return _Card(
            extension,
            fields_of(extension) if extension.status == "on" else [],
            self._has_panel(extension.name),
            extension.name in self._extensions.named_in_flags,
            self._may_install and folder == self._extensions.folder / extension.name,
            await self._extensions.installer.origin(folder),
            requirements,
            install_command(folder) if folder and not all(line.is_met for line in requirements) else "",
        )

    def _has_panel(self, name: str) -> bool:
        extension, panel = self._extensions.known.get(name), self._panels.get(name)
        return bool(extension and panel and extension.status == "on" and panel.version == extension.version)

    def _panel_updates(self) -> Updates:
        return {panel.container: gr.update(visible=self._has_panel(name)) for name, panel in self._panels.items()}


def _gradio_error(message: str, is_visible: bool = True) -> gr.Error:
    return gr.Error(html.escape(message, quote=False), visible=is_visible, print_exception=False)


def _build_panels(page: GuardedBlocks, extensions: ExtensionManager, column: gr.Column, tabs: Any) -> dict[str, _Panel]:
    """Runs each extension's ui(). Whatever a failing one has built is removed from the page again.

    Gradio has no documented way to undo a half-built layout, so this and its helpers use its build context. Without
    them one broken extension would stop the server. tests/plugins/test_ui_handlers.py covers each case.
    """
    panels = {}
    for extension in extensions.having("ui"):
        known_blocks, known_functions = set(page.blocks), set(page.fns)
        parent = tabs if extension.params.get("is_tab") else column
        try:
            container = _run_ui(page, extension, parent)
            _validate(page, page.blocks.keys() - known_blocks)
        except (Exception, SystemExit) as error:
            for key in page.blocks.keys() - known_blocks:
                page.blocks[key].unrender()  # type: ignore[no-untyped-call]
            for key in page.fns.keys() - known_functions:
                del page.fns[key]
            extensions.fail(extension, "in ui()", error)
        else:
            for key in page.fns.keys() - known_functions:
                page.guard(page.fns[key], extension)
            panels[extension.name] = _Panel(container, extension.version)
    return panels


def _run_ui(page: GuardedBlocks, extension: Extension, parent: Any) -> Any:
    outer = get_render_context()
    # Gradio sends every component's initial value to every browser, including a guest's, so secrets are blanked.
    secrets = {field.key: field.value for field in fields_of(extension) if field.setting.is_secret}
    extension.params.update(dict.fromkeys(secrets, ""))
    set_render_context(parent)  # `with parent` would re-parent it under the current container.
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
        Context.root_block = page  # Gradio clears this when a gr.Blocks inside ui() raises.


def _validate(page: GuardedBlocks, new_ids: set[int]) -> None:
    """Runs Gradio's final build steps early, since at the end one extension's error would break the whole page."""
    page.default_config.attach_load_events()
    for key in new_ids:
        block: Any = page.blocks[key]
        block.load_event_to_attach = None
        page.default_config.config_for_block(key, [], block)
    in_page = set(page.blocks.values())
    for function in page.fns.values():
        if not in_page.issuperset([*function.inputs, *function.outputs]):
            raise ValueError("an event uses a component that is not in the page")


def _submitted_values(event: UiEvent) -> dict[str, object]:
    try:
        return dict(json.loads(event.field("values")))
    except (ValueError, TypeError, RecursionError) as error:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The form could not be read. Reload the page.") from error
