"""What every tab is built with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gradio as gr

from modules.serving.services import Services
from modules.store.database import Database
from modules.webui.events import EventRouter, UiEvent, Updates, script
from modules.webui.generation import GenerationTasks
from modules.webui.parameters import ParametersTab

# MERGED window_copies: Keeps what is typed in the window's own storage as well, so that a reload brings back this window's text. The server has only the latest of all windows, and nothing that was typed while it was down.  # noqa: E501


class WindowCopies:
    def __init__(self, events: EventRouter) -> None:
        self._user = events.client_state()  # Set once the server's values are in the controls.
        events.on_load(self._name_user, outputs=[self._user])

    def keep(self, name: str, controls: Sequence[Any]) -> None:
        inputs = [self._user, *controls]
        storing, restoring = (script("window_copy", each, f"'{name}', ...values") for each in ("store", "restore"))
        gr.on([control.change for control in controls], None, inputs, js=f"(...values) => {storing}")
        self._user.change(None, inputs, controls, js=f"(...values) => {restoring}")

    async def _name_user(self, event: UiEvent) -> Updates:
        event.run_script("window_copy", "identify", event.user)
        return {self._user: [event.user]}


# MERGED shell: What every tab is built with.


@dataclass(frozen=True)
class PageContext:
    services: Services
    database: Database
    events: EventRouter
    generations: GenerationTasks
    tabs: Mapping[str, gr.Tab]  # By id. A tab's `select` event says that it has been opened.
    parameters: ParametersTab

    @cached_property
    def window_copies(self) -> WindowCopies:
        return WindowCopies(self.events)
