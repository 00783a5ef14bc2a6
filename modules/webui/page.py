"""Builds the Gradio page with its tabs and theme, and mounts it beside the API."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing

import gradio as gr
from fastapi import FastAPI
from starlette.middleware import Middleware

from modules.api.access import AccessPolicy
from modules.isolation.sandbox import Sandbox, SandboxLimits
from modules.serving.services import Services
from modules.store.database import Database, MeteredDatabase
from modules.training.manager import TrainingManager
from modules.webui.accounts import AccountRoutes
from modules.webui.characters.tab import CharactersTab
from modules.webui.chat.routes import ChatRoutes
from modules.webui.chat.session import ChatSessions
from modules.webui.chat.tab import ChatTab
from modules.webui.context import PageContext
from modules.webui.events import EventRouter, widget
from modules.webui.extensions import ExtensionsTab, GuardedBlocks
from modules.webui.extract.runs import Runs
from modules.webui.extract.tab import ExtractTab
from modules.webui.generation import GenerationTasks
from modules.webui.grammar.tab import GrammarTab
from modules.webui.header import HeaderRoutes
from modules.webui.login import LoginRoutes
from modules.webui.markup import render
from modules.webui.models.tab import ModelsTab
from modules.webui.notebook.tab import NotebookTab
from modules.webui.parameters import ParametersTab
from modules.webui.routes import STATIC, FileTransfers, PageRoutes, QuotaMiddleware, Quotas
from modules.webui.train.comparison import ComparisonTask
from modules.webui.train.tab import TrainTab

_NEUTRAL_SHADES = "#faf9f6 #f3f1ec #e6e3db #d3cfc4 #a39e94 #6f6b64 #55524d #3a3940 #26252c #1d1c22 #16151a"
_ACCENT_SHADES = "#f3f1fd #e8e4fb #d3ccf6 #b6abef #9a8ce6 #7563d6 #5d49c0 #4c3aa2 #3e3082 #332968 #221b45"
# System fonts, since the bold weights of the fonts that Gradio bundles lack most letters.
_FONTS = ("system-ui", "-apple-system", "Segoe UI", "Roboto", "Noto Sans", "sans-serif")
_MONO_FONTS = (gr.themes.LocalFont("IBM Plex Mono", weights=(400,)), "ui-monospace", "Consolas", "monospace")
_THEME_LIGHT_AND_DARK = {
    "body_background_fill": ("*neutral_50", "*neutral_950"),
    "body_text_color": ("*neutral_800", "*neutral_200"),
    "body_text_color_subdued": ("*neutral_500", "*neutral_400"),
    "background_fill_primary": ("white", "*neutral_900"),
    "background_fill_secondary": ("*neutral_100", "*neutral_800"),
    "block_background_fill": ("transparent", "transparent"),
    "block_border_width": ("0px", "0px"),
    "block_title_text_color": ("*body_text_color", "*body_text_color"),
    "block_info_text_color": ("*body_text_color_subdued", "*body_text_color_subdued"),
    "border_color_primary": ("*neutral_200", "#33323b"),
    "color_accent_soft": ("*primary_100", "#2c2748"),
    "input_background_fill": ("white", "*neutral_900"),
    "input_border_color": ("*neutral_300", "#413f4a"),
    "input_border_color_focus": ("*primary_500", "*primary_400"),
    "input_border_width": ("1px", "1px"),
    "input_placeholder_color": ("#767169", "#918e98"),
    "link_text_color": ("*primary_600", "*primary_300"),
    "slider_color": ("*primary_500", "*primary_400"),
    "checkbox_label_background_fill": ("*background_fill_primary", "*background_fill_primary"),
    "checkbox_label_background_fill_selected": ("*color_accent_soft", "*color_accent_soft"),
    "checkbox_label_border_width": ("1px", "1px"),
    "button_border_width": ("1px", "1px"),
    "button_primary_background_fill": ("*primary_600", "*primary_500"),
    "button_primary_background_fill_hover": ("*primary_700", "*primary_600"),
    "button_primary_border_color": ("transparent", "transparent"),
    "button_secondary_background_fill": ("*background_fill_primary", "*background_fill_primary"),
    "button_secondary_background_fill_hover": ("*background_fill_secondary", "*background_fill_secondary"),
    "button_secondary_border_color": ("*input_border_color", "*input_border_color"),
    "button_secondary_text_color": ("*body_text_color", "*body_text_color"),
}
_TABS = ("chat", "notebook", "grammar", "extract", "train", "characters", "models", "parameters", "extensions")
_SANDBOX_SECONDS = 60


@asynccontextmanager
async def mounted_page(
    app: FastAPI, services: Services, policy: AccessPolicy, guest_bytes: int
) -> AsyncIterator[gr.Blocks]:
    with closing(MeteredDatabase(services.data.database)) as database:
        quotas = Quotas(guest_bytes, services.data, database)
        app.user_middleware.append(Middleware(QuotaMiddleware, quotas))  # Innermost, so that the user is known.
        async with (
            aclosing(GenerationTasks(services.host, services.generator)) as generations,
            aclosing(Sandbox(SandboxLimits(_SANDBOX_SECONDS))) as sandbox,
            aclosing(Runs(services)) as extractions,
            aclosing(TrainingManager(services)) as trainings,
            aclosing(ComparisonTask(services)) as comparison,
        ):
            transfers = FileTransfers()
            sessions = ChatSessions(database, generations, services.generator, services.host, sandbox)
            with GuardedBlocks(services.extensions, title="Gramarye", analytics_enabled=False, fill_width=True) as page:
                events = EventRouter(page, services.data, database, transfers, quotas)
                context = _build_frame(services, events, database, generations)
                _build_tabs(app, context, sessions, sandbox, extractions, trainings)
                with context.tabs["train"]:
                    app.include_router(TrainTab(context, trainings, comparison).router)
                with context.tabs["extensions"]:
                    ExtensionsTab(context, page, may_install=not policy.accounts.is_disabled)
                events.finish()
            app.include_router(PageRoutes(services, transfers).router)
            app.include_router(HeaderRoutes(services, sessions).router)
            app.include_router(ChatRoutes(sessions, services.data).router)
            app.include_router(LoginRoutes(policy).router)
            app.include_router(AccountRoutes(policy, context, extractions).router)
            _mount(app, page, policy.subpath)
            yield page


def _build_frame(
    services: Services, events: EventRouter, database: Database, generations: GenerationTasks
) -> PageContext:
    """Builds the header, the empty tabs, and the Parameters tab, which the others read their settings from."""
    widget(render("page", "header"), elem_id="header")
    with gr.Tabs(elem_id="tabs", overflow_behavior="wrap"):
        tabs = {name: gr.Tab(name.title(), id=name, elem_id=f"{name}-tab") for name in _TABS}
    with tabs["parameters"]:
        return PageContext(services, database, events, generations, tabs, ParametersTab(events, tabs["parameters"]))


def _build_tabs(
    app: FastAPI,
    context: PageContext,
    sessions: ChatSessions,
    sandbox: Sandbox,
    extractions: Runs,
    trainings: TrainingManager,
) -> None:
    """The order matters: a tab is built after the tabs that it sends things to."""
    with context.tabs["notebook"]:
        notebook = NotebookTab(context)
        app.include_router(notebook.router)
    with context.tabs["chat"]:
        chat = ChatTab(context, notebook, sessions, sandbox)
    with context.tabs["extract"]:
        extract = ExtractTab(context, extractions, trainings)
        app.include_router(extract.router)
    with context.tabs["grammar"]:
        GrammarTab(context, {"chat": chat.grammar, "notebook": notebook.grammar, "extract": extract.grammar})
    with context.tabs["characters"]:
        CharactersTab(context, chat)
    with context.tabs["models"]:
        app.include_router(ModelsTab(context, sandbox).router)


def _mount(app: FastAPI, page: gr.Blocks, subpath: str) -> None:
    gr.mount_gradio_app(
        app,
        page,
        "/",
        root_path=subpath or None,
        theme=_theme(),
        head=f"<style>{''.join(path.read_text(encoding='utf-8') for path in sorted(STATIC.glob('*.css')))}</style>",
        favicon_path=str(STATIC / "favicon.svg"),
        footer_links=[],
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
    )


def _theme() -> gr.themes.Base:
    """The style sheets in static/ take their colours from this theme's variables."""
    light = {name: pair[0] for name, pair in _THEME_LIGHT_AND_DARK.items()}
    dark = {f"{name}_dark": pair[1] for name, pair in _THEME_LIGHT_AND_DARK.items()}
    base = gr.themes.Base(
        primary_hue=gr.themes.Color(*_ACCENT_SHADES.split()),
        secondary_hue=gr.themes.Color(*_ACCENT_SHADES.split()),
        neutral_hue=gr.themes.Color(*_NEUTRAL_SHADES.split()),
        font=_FONTS,
        font_mono=_MONO_FONTS,
    )
    return base.set(
        **light,
        **dark,
        block_padding="0px",
        block_radius="0px",
        block_title_text_weight="600",
        form_gap_width="14px",
        layout_gap="14px",
        input_radius="8px",
        input_padding="8px 10px",
        button_large_radius="8px",
        button_large_padding="7px 14px",
        button_large_text_size="*text_md",
        button_large_text_weight="500",
        button_small_radius="8px",
    )
