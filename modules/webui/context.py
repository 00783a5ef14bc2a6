"""The shared objects that every tab is built with."""

from collections.abc import Mapping
from dataclasses import dataclass

import gradio as gr

from modules.serving.services import Services
from modules.store.database import Database
from modules.webui.events import EventRouter
from modules.webui.generation import GenerationTasks
from modules.webui.parameters import ParametersTab


@dataclass(frozen=True)
class PageContext:
    services: Services
    database: Database
    events: EventRouter
    generations: GenerationTasks
    tabs: Mapping[str, gr.Tab]  # By id. A tab's `select` event fires when it is opened.
    parameters: ParametersTab
