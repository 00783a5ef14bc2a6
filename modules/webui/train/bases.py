"""The base models that the page offers for training, and the default among them."""

from dataclasses import dataclass

from loaders.registry import TRANSFORMERS
from modules.models.inspection.report import ModelReport
from modules.serving.services import Services

DOWNLOADABLE_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_SMALL_PARAMETERS = 2e9


@dataclass(frozen=True)
class BaseChoices:
    # Each model's parameter count, by name. None for the model that has yet to be downloaded.
    parameters: dict[str, int | None]
    default: str
    ggufs: list[str]  # GGUF models cannot be trained. The form names them to explain why they are not offered.


async def base_choices(services: Services) -> BaseChoices:
    """The default is the loaded model, or else the smallest chat model, or else one to download."""
    reports = await services.inventory.read()
    loaded = [str(status.name) for status in services.host.statuses() if status.info]
    for name in loaded:
        if name not in reports and (report := await services.inventory.report(name, {})):
            reports[name] = report
    sizes = {name: size for name, report in reports.items() if (size := _trainable_parameters(report))}
    small = [name for name, size in sizes.items() if size <= _MAX_SMALL_PARAMETERS and reports[name].template_source]
    proposals = [*(name for name in loaded if name in sizes), *sorted(small, key=sizes.__getitem__), DOWNLOADABLE_BASE]
    ggufs = [name for name, report in reports.items() if report.format == "gguf" and report.purpose == "generation"]
    return BaseChoices({**sizes, DOWNLOADABLE_BASE: sizes.get(DOWNLOADABLE_BASE)}, proposals[0], ggufs)


def _trainable_parameters(report: ModelReport) -> int:
    """Returns the model's parameter count, or 0 if it cannot be trained."""
    is_trainable = not report.error and report.loader == TRANSFORMERS.name and report.purpose == "generation"
    return report.footprint.num_parameters if is_trainable and report.footprint else 0
