"""Where every request is counted and logged."""

import logging

from modules.contracts.users import OWNER
from modules.operations.metrics import Metrics
from modules.operations.reports import Report
from modules.operations.request_queue import RequestQueue

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(self, max_queue: int, logs_text: bool, max_user_queue: int | None = None, owner: str = OWNER) -> None:
        self.queue = RequestQueue(max_queue, max_user_queue, owner)
        self.metrics = Metrics(self.queue)
        self.logs_text = logs_text

    def record(self, report: Report) -> None:
        self.metrics.record(report)
        logger.info("%s", report.line(self.logs_text))
