"""What a handler is given: who asks, the controls' values, and ways to answer beside updating them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modules.access.redaction import redact
from modules.contracts.users import Identity
from modules.store.paths import UserData
from modules.webui.transfers import File, Transfers

Updates = dict[Any, Any]  # From a component to its new value, or to a gr.update.


@dataclass
class Call:
    """Values come as the browser sent them, unchecked."""

    identity: Identity
    data: UserData  # The user's own.
    page_id: str  # Of one browser tab, until it is reloaded.
    values: Mapping[Any, Any]
    fields: Mapping[str, Any]  # Of the element that was clicked in a widget: its data-* attributes.
    query: Mapping[str, str]  # Of the page's address.
    transfers: Transfers
    effects: list[tuple[str, str, object]] = field(default_factory=list)

    @property
    def user(self) -> str:
        return self.identity.user

    def __getitem__(self, component: object) -> Any:
        return self.values[component]

    def text(self, component: object) -> str:
        return _as_text(self.values[component])

    def field(self, name: str) -> str:
        return _as_text(self.fields.get(name))

    @property
    def action(self) -> str:
        return self.field("action")

    def files(self) -> list[File]:
        """Those that were picked in a widget's file input."""
        return [self.transfers.take(self.user, ticket) for ticket in self.field("tickets").split()]

    def tell(self, text: str, kind: str = "note") -> None:
        """A passing message. `kind` is as for a notice."""
        self.run_script("page", "toast", {"text": redact(text), "kind": kind})

    def offer(self, file_name: str, data: bytes) -> None:
        """The browser downloads it."""
        self.run_script("page", "download", self.transfers.put(self.user, File(file_name, data)))

    def go_to(self, tab: str) -> None:
        self.run_script("page", "goTo", tab)

    def run_script(self, module: str, function: str, argument: object = None) -> None:
        """Has the browser call a function of `static/<module>.js`, once the handler has ended."""
        self.effects.append((module, function, argument))


def _as_text(value: object) -> str:
    """A browser's text may hold half of a surrogate pair, which nothing can store."""
    return "" if value is None else str(value).encode(errors="replace").decode()
