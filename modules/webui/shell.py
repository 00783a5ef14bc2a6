"""What every tab is built with."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import gradio as gr

from modules.api.services import Services
from modules.store.database import Database
from modules.webui.parameters_tab import ParametersTab
from modules.webui.window_copies import WindowCopies
from modules.webui.wiring import Wiring
from modules.webui.writer import Writer


@dataclass(frozen=True)
class Shell:
    services: Services
    database: Database
    wiring: Wiring
    writer: Writer
    tabs: Mapping[str, gr.Tab]  # By id. A tab's `select` event says that it has been opened.
    parameters: ParametersTab

    @cached_property
    def window_copies(self) -> WindowCopies:
        return WindowCopies(self.wiring)
