"""The cards of suggested models, with whether each fits this machine's memory."""

import asyncio

import gradio as gr

from modules.models.settings import merge_settings
from modules.models.starters import DEFAULT_MODEL, StarterCard, recommended, suggestions
from modules.serving.hosted_model import LoadRequest
from modules.webui.context import PageContext
from modules.webui.events import UiEvent, Updates, widget
from modules.webui.markup import render
from modules.webui.models.chosen_model import ChosenModel


class StarterCards:
    """The suggested models.

    They are shown across the top while the user has no model, or only the default one although a better one would fit.
    Otherwise they are folded into an accordion.
    """

    def __init__(self, context: PageContext) -> None:
        self._events, self._services = context.events, context.services
        self._suggestions: list[StarterCard] = []
        self._welcome = widget(elem_id="model-welcome")

    def build_accordion(self) -> None:
        with gr.Accordion("Suggested models", open=False, elem_id="model-suggestions") as self._accordion:
            self._cards = widget(elem_id="model-starters")
        self.polled_outputs = (self._welcome, self._accordion, self._cards)

    def connect(self, chosen: ChosenModel) -> None:
        async def start(event: UiEvent) -> Updates:
            name = event.field("name")
            self._services.host.load(LoadRequest(name, {}))
            event.run_script("chat", "useMainModel")
            event.run_script("models", "poll", "#model-workers")
            return await chosen.choose(event, name)

        self._events.for_owner([self._welcome.submit, self._cards.submit], start, outputs=chosen.outputs)

    async def refresh(self) -> None:
        planner = self._services.host.planner
        device = merge_settings(planner.flag_values).get("device", "auto")
        self._suggestions = await asyncio.to_thread(suggestions, planner.registry, device)

    def show(self) -> Updates:
        reports = self._services.inventory.reports
        names = {name for name, r in reports.items() if not r or (r.purpose == "generation" and not r.error)}
        names |= {str(status.name) for status in self._services.host.statuses() if status.state != "failed"}
        best = recommended(self._suggestions)
        is_new = not names or (names == {DEFAULT_MODEL} and best is not None)
        cards = render("models", "starters", self._suggestions, reports, best)
        return {
            self._welcome: render("models", "welcome", cards, bool(names)) if is_new else "",
            self._accordion: gr.update(visible=not is_new),
            self._cards: cards,
        }
