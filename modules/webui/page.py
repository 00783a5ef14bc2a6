"""Builds the page and mounts it beside the API."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing

import gradio as gr
from fastapi import FastAPI
from starlette.middleware import Middleware

from modules.access.policy import AccessPolicy
from modules.api.services import Services
from modules.isolation.sandbox import Sandbox, SandboxLimits
from modules.store.database import Database
from modules.store.metered_database import MeteredDatabase
from modules.webui.characters.tab import CharactersTab
from modules.webui.chat.desk import Desk
from modules.webui.chat.tab import ChatTab
from modules.webui.chat.view import ChatRoutes
from modules.webui.extensions.guarded_blocks import GuardedBlocks
from modules.webui.extensions.tab import ExtensionsTab
from modules.webui.extract.runs import Runs
from modules.webui.extract.tab import ExtractTab
from modules.webui.login import LoginRoutes
from modules.webui.markup import render
from modules.webui.models.tab import ModelsTab
from modules.webui.notebook.tab import NotebookTab
from modules.webui.parameters_tab import ParametersTab
from modules.webui.quotas import QuotaMiddleware, Quotas
from modules.webui.routes import STATIC, PageRoutes
from modules.webui.shell import Shell
from modules.webui.theme import theme
from modules.webui.transfers import Transfers
from modules.webui.wiring import Wiring, widget
from modules.webui.workbench.tab import WorkbenchTab
from modules.webui.writer import Writer

_TABS = ("chat", "notebook", "grammar", "extract", "characters", "models", "parameters", "extensions")
_MAX_READING_SECONDS = 60
_QUEUE_POLL_SECONDS = 0.03


@asynccontextmanager
async def mounted_page(
    app: FastAPI, services: Services, policy: AccessPolicy, guest_bytes: int
) -> AsyncIterator[gr.Blocks]:
    with closing(MeteredDatabase(services.data.database)) as database:
        quotas = Quotas(guest_bytes, services.data, database)
        app.user_middleware.append(Middleware(QuotaMiddleware, quotas))  # Inside the guard, which says who asks.
        async with (
            aclosing(Writer(services.host, services.responder)) as writer,
            aclosing(Sandbox(SandboxLimits(_MAX_READING_SECONDS))) as file_readers,
            aclosing(Runs(services)) as extractions,
        ):
            transfers, desk = Transfers(), Desk(database, writer)
            with GuardedBlocks(services.extensions, title="Gramarye", analytics_enabled=False, fill_width=True) as page:
                wiring = Wiring(page, services.data, database, transfers, quotas)
                shell = _build_frame(services, wiring, database, writer)
                _build_tabs(app, shell, desk, file_readers, extractions)
                with shell.tabs["extensions"]:
                    ExtensionsTab(shell, page)
                shell.wiring.finish()
            app.include_router(PageRoutes(services, transfers).router)
            app.include_router(ChatRoutes(desk, services.data).router)
            app.include_router(LoginRoutes(policy).router)
            _mount(app, page, policy.subpath)
            yield page


def _build_frame(services: Services, wiring: Wiring, database: Database, writer: Writer) -> Shell:
    widget(render("page", "header"), elem_id="header")
    with gr.Tabs(elem_id="tabs", overflow_behavior="wrap"):
        tabs = {name: gr.Tab(name.title(), id=name, elem_id=f"{name}-tab") for name in _TABS}
    with tabs["parameters"]:
        return Shell(services, database, wiring, writer, tabs, ParametersTab(wiring, tabs["parameters"]))


def _build_tabs(app: FastAPI, shell: Shell, desk: Desk, file_readers: Sandbox, extractions: Runs) -> None:
    """Each after those that it hands things to."""
    with shell.tabs["notebook"]:
        notebook = NotebookTab(shell)
        app.include_router(notebook.router)
    with shell.tabs["chat"]:
        chat = ChatTab(shell, notebook, desk, file_readers)
    with shell.tabs["extract"]:
        extract = ExtractTab(shell, extractions)
        app.include_router(extract.router)
    with shell.tabs["grammar"]:
        WorkbenchTab(shell, {"chat": chat.grammar, "notebook": notebook.grammar, "extract": extract.grammar})
    with shell.tabs["characters"]:
        CharactersTab(shell, chat)
    with shell.tabs["models"]:
        app.include_router(ModelsTab(shell).router)


def _mount(app: FastAPI, page: gr.Blocks, subpath: str) -> None:
    gr.mount_gradio_app(
        app,
        page,
        "/",
        root_path=subpath or None,
        theme=theme(),
        head=f"<style>{''.join(path.read_text(encoding='utf-8') for path in sorted(STATIC.glob('*.css')))}</style>",
        favicon_path=str(STATIC / "favicon.svg"),
        footer_links=[],
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
    )
    # Gradio polls its queue every millisecond, which costs an idle server 7% of a core. Few of our events use it.
    page._queue.sleep_when_free = page._queue.progress_update_sleep_when_free = _QUEUE_POLL_SECONDS
