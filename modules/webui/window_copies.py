"""Keeps what is typed in the window's own storage as well, so that a reload brings back this window's text.

The server has only the latest of all windows, and nothing that was typed while it was down.
"""

from collections.abc import Sequence
from typing import Any

import gradio as gr

from modules.webui.calls import Call, Updates
from modules.webui.wiring import Wiring, script


class WindowCopies:
    def __init__(self, wiring: Wiring) -> None:
        self._user = wiring.carrier()  # Set once the server's values are in the controls.
        wiring.on_load(self._name_user, outputs=[self._user])

    def keep(self, name: str, controls: Sequence[Any]) -> None:
        inputs = [self._user, *controls]
        storing, restoring = (script("window_copy", each, f"'{name}', ...values") for each in ("store", "restore"))
        gr.on([control.change for control in controls], None, inputs, js=f"(...values) => {storing}")
        self._user.change(None, inputs, controls, js=f"(...values) => {restoring}")

    async def _name_user(self, call: Call) -> Updates:
        call.run_script("window_copy", "identify", call.user)
        return {self._user: [call.user]}
