"""Builds the page and mounts it beside the API."""

from pathlib import Path

import gradio as gr
from fastapi import FastAPI

from modules.catalog.host import ModelHost
from modules.conversation.responder import Responder
from modules.store.grammar_files import GrammarLibrary
from modules.store.presets import PresetLibrary
from modules.webui.chat_tab import ChatTab

_STATIC = Path(__file__).parent / "static"
# The bold file that Gradio bundles lacks most letters.
_FONTS = (gr.themes.LocalFont("IBM Plex Sans", weights=(400,)), "system-ui", "sans-serif")


def mount_page(
    app: FastAPI, host: ModelHost, responder: Responder, grammars: GrammarLibrary, presets: PresetLibrary
) -> None:
    with gr.Blocks(title="Gramarye", analytics_enabled=False) as page:
        gr.HTML('<h1 id="brand">Gramarye <small>local models that obey a grammar</small></h1>')
        with gr.Tab("Chat"):
            ChatTab(page, host, responder, grammars, presets)
    gr.mount_gradio_app(
        app,
        page,
        "/",
        theme=gr.themes.Default(primary_hue="indigo", neutral_hue="slate", font=_FONTS),
        css_paths=_STATIC / "style.css",
        favicon_path=str(_STATIC / "favicon.svg"),
        footer_links=[],
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
    )
