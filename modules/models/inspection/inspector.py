"""Says what a model is and whether it can load, from its headers, before any native code opens it."""

from dataclasses import replace
from pathlib import Path

import psutil

from loaders import memory
from loaders.registry import GGUF_COPY, MMPROJ, NO_PROJECTOR, Registry, is_installed, require_fit, require_usable
from loaders.transformers.dequantization import dequantization_cause, missing_packages
from modules.contracts.errors import ErrorCode, GramaryeError, draft_model_error
from modules.contracts.loader import Footprint, LoaderSpec, LoadSettings
from modules.models.inspection.adapters import adapter_as_model, check_adapter, declared_base
from modules.models.inspection.gguf_model import GgufInspection
from modules.models.inspection.hf_model import HfInspection
from modules.models.inspection.libraries import is_built_for_cpu
from modules.models.inspection.report import (
    DraftReport,
    MemoryEstimate,
    ModelReport,
    ReportBuilder,
    size_text,
    unsupported,
)
from modules.models.inspection.tokenizer import with_template_override
from modules.models.locate import is_adapter_folder, models_in, resolve_model

_LONGER_CONTEXT_FACTOR = 3  # A smaller gain is not worth a warning.
_OPTIONS_FOR_DRAFTS = ("trust_remote_code", "dtype", "bf16")  # The other options are tuned to the main model.


def inspect_model(path: Path, registry: Registry, loader_name: str | None, settings: LoadSettings) -> ModelReport:
    """Never raises for a bad model: the report holds the error."""
    return complete_report(read_headers(path, registry, loader_name, settings), registry, settings)


def read_headers(path: Path, registry: Registry, loader_name: str | None, settings: LoadSettings) -> ModelReport:
    """The part of a report that does not change with the template override or the memory that is free."""
    builder, requested = ReportBuilder(path), None
    with builder.step():
        requested = registry.named(loader_name) if loader_name else None
    with builder.step():
        path, owner = _locate(path, registry, requested)
        builder.record(path=path)
        if owner:
            builder.record(format=min(owner.formats, default=None))
            require_usable(_choose_loader(builder, requested, owner), settings)
        else:
            _inspect(path, builder, registry, requested, settings)
    if settings.draft_model and not builder.report.error:
        with builder.step():
            builder.record(draft=_inspect_draft(settings.draft_model, builder.report, registry, settings))
    return builder.report


def draft_settings(settings: LoadSettings, registry: Registry) -> LoadSettings:
    """The draft model's settings, derived from the main model's."""
    options = {option.name: option.default for spec in registry.specs for option in spec.options}
    options |= {name: settings.options[name] for name in _OPTIONS_FOR_DRAFTS if name in settings.options}
    options |= {MMPROJ.name: NO_PROJECTOR} | ({"gpu_layers": 0} if settings.options.get("gpu_layers") == 0 else {})
    return LoadSettings(settings.context_length, settings.num_slots, settings.num_threads, options, settings.device)


def _inspect_draft(path: Path, main: ModelReport, registry: Registry, settings: LoadSettings) -> DraftReport:
    """The vocabularies are compared in the worker, since only a loader knows what each of its ids means."""
    if main.purpose != "generation":
        raise unsupported("An embedding model writes no text, so it takes no draft model. Leave out --model-draft.")
    settings = draft_settings(settings, registry)
    report = read_headers(path, registry, None, settings)
    if report.loader != main.loader and report.format in registry.named(str(main.loader)).formats:
        report = read_headers(path, registry, main.loader, settings)
    if report.error:
        raise draft_model_error(report.error)
    if report.purpose != "generation":
        raise draft_model_error(unsupported(f"{path} is an embedding model. Choose a small language model."))
    return DraftReport(report.path, str(report.loader), report.footprint)


def complete_report(report: ModelReport, registry: Registry, settings: LoadSettings) -> ModelReport:
    """Adds the template override, and the memory that is needed and free now. It opens none of the model's files."""
    builder = ReportBuilder(report.path)
    builder.report = report
    if report.loader:
        builder.report = with_template_override(report, settings.chat_template)
        with builder.step():
            _estimate_memory(builder, registry, settings)
    return builder.report


def _locate(path: Path, registry: Registry, requested: LoaderSpec | None) -> tuple[Path, LoaderSpec | None]:
    """Returns the model's path, and the plugin loader that owns its format if there is one."""
    prefers_gguf = requested is not None and "gguf" in requested.formats
    path = resolve_model(path, lambda candidate: registry.owner_of(candidate) is not None, prefers_gguf)
    owner = registry.owner_of(path, requested)
    if owner and requested not in (None, owner) and path.is_dir():  # A folder may hold the model in both formats.
        others = models_in(path, lambda _: False, prefers_gguf)
        if len(others) == 1:
            return others[0], None
    return path, owner


def _inspect(
    path: Path, builder: ReportBuilder, registry: Registry, requested: LoaderSpec | None, settings: LoadSettings
) -> None:
    if path.is_dir() and is_adapter_folder(path):
        raise adapter_as_model(path, declared_base(path))
    model = HfInspection(path, builder) if path.is_dir() else GgufInspection(path, builder)
    report = builder.report
    if report.format is None or not model.is_text_model:
        return
    spec = _choose_loader(builder, requested, registry.default_for(report.format, report.purpose))
    with builder.step():
        require_usable(spec, settings)
    with builder.step():
        model.check_for(spec, settings)
    adapter_bytes = 0
    for lora in settings.loras:
        with builder.step():
            adapter_bytes += check_adapter(lora, model.as_base(), bool(settings.options.get("trust_remote_code")))
    builder.record(adapter_bytes=adapter_bytes)


def _choose_loader(builder: ReportBuilder, requested: LoaderSpec | None, default: LoaderSpec) -> LoaderSpec:
    spec = default
    if requested and requested is not default:
        with builder.step():
            require_fit(requested, str(builder.report.format), builder.report.purpose, default)
            spec = requested
    builder.record(loader=spec.name, is_loader_installed=is_installed(spec))
    return spec


def _estimate_memory(builder: ReportBuilder, registry: Registry, settings: LoadSettings) -> None:
    if (footprint := builder.report.footprint) is None:
        return
    spec = registry.named(str(builder.report.loader))
    options = {option.name: settings.options.get(option.name, option.default) for option in spec.options}
    keeps_off_gpu = options.get("gpu_layers") == 0 or (not spec.needs_cuda and is_built_for_cpu(spec.packages))
    gpus = [] if keeps_off_gpu else memory.nvidia_gpus(settings.device)
    free_ram = memory.free_ram_bytes()
    free = memory.usable_bytes([gpu.free_bytes for gpu in gpus]) if gpus else free_ram
    is_accelerated = bool(gpus) or settings.device == "mps"
    loaded = _loaded_bytes(spec, footprint, settings, is_accelerated)
    weights = builder.report.adapter_bytes + builder.report.projector_bytes + loaded
    if (draft := builder.report.draft) and (own := draft.footprint):
        weights += _loaded_bytes(registry.named(draft.loader), own, draft_settings(settings, registry), is_accelerated)
        per_token = footprint.cache_bytes_per_token + own.cache_bytes_per_token - own.window_bytes_per_token
        footprint = replace(footprint, cache_bytes_per_token=per_token)
    settings = replace(settings, footprint=footprint)
    settings = replace(settings, num_slots=memory.fit_slots(settings, free - weights))
    context = memory.fit_context(settings, footprint.trained_length, free - weights)
    is_generator = builder.report.purpose == "generation"
    needed = weights + (memory.cache_bytes(footprint, context, settings.num_slots) if is_generator else 0)
    builder.record(memory=MemoryEstimate(needed, free, "gpu" if gpus else "cpu", context))
    _check_quantized_kernels(builder, footprint, settings, is_accelerated, loaded)
    if is_generator:
        _suggest_fewer_slots(builder, footprint, settings, context, free - weights)

    advice = _memory_advice(set(options), footprint)
    total_bytes = sum(gpu.total_bytes for gpu in gpus) + (0 if spec.needs_cuda else _all_host_bytes())
    offloads_to_disk = options.get("cpu_memory") or (gpus and "cpu_memory" in options)
    may_run_as_gguf = is_generator and options.get(GGUF_COPY.name)  # Checked again if no copy is made.
    can_stay_on_disk = builder.report.format == "gguf" or may_run_as_gguf or offloads_to_disk
    if 0 < total_bytes < weights and not can_stay_on_disk:
        message = f"The weights need {size_text(weights)}, but there is only {size_text(total_bytes)} of memory in all."
        raise GramaryeError(ErrorCode.OUT_OF_MEMORY, f"{message} {advice}")
    if needed > free:
        kind = "GPU memory" if gpus else "memory"
        message = f"The model needs about {size_text(needed)}, but {size_text(free)} of {kind} is free."
        step = "Lower --ctx-size, or close other programs." if weights <= free else advice
        builder.warn(f"{message} It may be slow, or fail to load. {step}")


def _loaded_bytes(spec: LoaderSpec, footprint: Footprint, settings: LoadSettings, is_accelerated: bool) -> int:
    return spec.weight_bytes(footprint, settings, is_accelerated) if spec.weight_bytes else footprint.weight_bytes


def _check_quantized_kernels(
    builder: ReportBuilder, footprint: Footprint, settings: LoadSettings, is_accelerated: bool, loaded_bytes: int
) -> None:
    if not (method := footprint.dequantizable_method) or not footprint.num_quantized_parameters:
        return
    if cause := dequantization_cause(method, settings, is_accelerated):
        sizes = f"from {size_text(footprint.weight_bytes)} to {size_text(loaded_bytes)}"
        builder.warn(f"transformers expands the {method} weights {sizes}, because {cause}. A GGUF keeps its size.")
    elif missing := missing_packages(method, is_accelerated):
        raise unsupported(f"{builder.report.path} is quantized with {method}, and {missing}. Or use a GGUF of it.")


def _suggest_fewer_slots(
    builder: ReportBuilder, footprint: Footprint, settings: LoadSettings, context: int, spare_bytes: int
) -> None:
    """Warns where the slots' sliding windows or recurrent states take most of the KV cache's memory."""
    for num_slots in range(settings.num_slots - 1, 0, -1):
        longer = memory.fit_context(replace(settings, num_slots=num_slots), footprint.trained_length, spare_bytes)
        if longer >= _LONGER_CONTEXT_FACTOR * context:
            builder.warn(
                f"Each of the {settings.num_slots} parallel replies keeps a cache of its own, which leaves room for "
                f"{context:,} tokens of context. With --parallel {num_slots} there is room for {longer:,}."
            )
            return


def _all_host_bytes() -> int:
    """RAM and swap in all, rather than what is free, since another model may be about to be unloaded."""
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def _memory_advice(option_names: set[str], footprint: Footprint) -> str:
    steps = ["Use a smaller model or a smaller quantization, such as a Q4_K_M GGUF"]
    if "load_in_4bit" in option_names and not footprint.is_quantized:
        steps.append("add --load-in-4bit")
    if "cpu_memory" in option_names:
        steps.append("set --cpu-memory to leave the rest on disk")
    return ", or ".join(steps) + "."
