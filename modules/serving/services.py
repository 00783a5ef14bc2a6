"""The server's long-lived objects, which the API and the page share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modules.grammar.service import GrammarService
from modules.models.inventory import Inventory
from modules.models.jobs import ModelJobs
from modules.plugins.manager import ExtensionManager
from modules.serving.generator import Generator
from modules.serving.host import ModelHost
from modules.serving.metrics import Monitor
from modules.serving.request_context import current_request
from modules.store.paths import UserData


@dataclass(frozen=True)
class Services:
    host: ModelHost
    generator: Generator
    grammars: GrammarService
    data: UserData
    monitor: Monitor
    jobs: ModelJobs
    inventory: Inventory
    extensions: ExtensionManager
    api_defaults: Mapping[str, Any] = field(default_factory=dict)  # For the fields that a request leaves out.

    def callers_data(self) -> UserData:
        """The data folder (presets, grammars and so on) of the user whose API request is being served."""
        return self.data.of(request.user) if (request := current_request()) else self.data
