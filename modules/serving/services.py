"""What the routes work with."""

from dataclasses import dataclass

from modules.grammar.service import GrammarService
from modules.models.inventory import Inventory
from modules.models.jobs import ModelJobs
from modules.plugins.manager import ExtensionManager
from modules.serving.extended_responder import ExtendedResponder
from modules.serving.host import ModelHost
from modules.serving.metrics import Monitor
from modules.serving.request_context import current_request
from modules.store.paths import UserData


@dataclass(frozen=True)
class Services:
    host: ModelHost
    responder: ExtendedResponder
    grammars: GrammarService
    data: UserData
    monitor: Monitor
    jobs: ModelJobs
    inventory: Inventory
    extensions: ExtensionManager

    def callers_data(self) -> UserData:
        """The named files of the user whose API request is being served."""
        return self.data.of(visit.user) if (visit := current_request()) else self.data
