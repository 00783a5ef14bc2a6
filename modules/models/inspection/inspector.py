"""Says what a model is and whether it can load, from its headers, before any native code opens it."""

from dataclasses import replace
from pathlib import Path

import psutil

from loaders import memory
from loaders.registry import Registry, is_installed, require_fit, require_usable
from loaders.transformers.dequantization import dequantization_cause, missing_packages
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint, LoaderSpec, LoadSettings
from modules.models.inspection.adapters import adapter_as_model, check_adapter, declared_base
from modules.models.inspection.gguf_model import GgufInspection
from modules.models.inspection.hf_model import HfInspection
from modules.models.inspection.libraries import is_built_for_cpu
from modules.models.inspection.report import Findings, MemoryEstimate, ModelReport, size_text, unsupported
from modules.models.inspection.tokenizer import record_override
from modules.models.locate import is_adapter_folder, models_in, resolve

_LONGER_CONTEXT_FACTOR = 3  # A smaller gain is not worth a warning.


# MERGED memory_estimate: Memory needed against memory free.


def estimate_memory(findings: Findings, spec: LoaderSpec, settings: LoadSettings) -> None:
    if (footprint := findings.report.footprint) is None:
        return
    options = {option.name: settings.options.get(option.name, option.default) for option in spec.options}
    keeps_off_gpu = options.get("gpu_layers") == 0 or (not spec.needs_cuda and is_built_for_cpu(spec.packages))
    gpus = [] if keeps_off_gpu else memory.nvidia_gpus(settings.device)
    free_ram = memory.free_ram_bytes()
    free = memory.usable_bytes([gpu.free_bytes for gpu in gpus]) if gpus else free_ram
    is_accelerated = bool(gpus) or settings.device == "mps"
    loaded = spec.weight_bytes(footprint, settings, is_accelerated) if spec.weight_bytes else footprint.weight_bytes
    weights = findings.report.adapter_bytes + loaded
    settings = replace(settings, footprint=footprint)
    settings = replace(settings, num_slots=memory.fit_slots(settings, free - weights))
    context = memory.fit_context(settings, footprint.trained_length, free - weights)
    is_generator = findings.report.purpose == "generation"
    needed = weights + (memory.cache_bytes(footprint, context, settings.num_slots) if is_generator else 0)
    findings.record(memory=MemoryEstimate(needed, free, "gpu" if gpus else "cpu", context))
    _check_quantized_kernels(findings, footprint, settings, is_accelerated, loaded)
    if is_generator:
        _suggest_fewer_slots(findings, footprint, settings, context, free - weights)

    advice = _advice(set(options), footprint)
    ceiling = sum(gpu.total_bytes for gpu in gpus) + (0 if spec.needs_cuda else _all_host_bytes())
    offloads_to_disk = options.get("cpu_memory") or (gpus and "cpu_memory" in options)
    can_stay_on_disk = findings.report.format == "gguf" or offloads_to_disk
    if 0 < ceiling < weights and not can_stay_on_disk:
        message = f"The weights need {size_text(weights)}, but there is only {size_text(ceiling)} of memory in all."
        raise GramaryeError(ErrorCode.OUT_OF_MEMORY, f"{message} {advice}")
    if needed > free:
        kind = "GPU memory" if gpus else "memory"
        message = f"The model needs about {size_text(needed)}, but {size_text(free)} of {kind} is free."
        step = "Lower --ctx-size, or close other programs." if weights <= free else advice
        findings.warn(f"{message} It may be slow, or fail to load. {step}")


def _check_quantized_kernels(
    findings: Findings, footprint: Footprint, settings: LoadSettings, is_accelerated: bool, loaded_bytes: int
) -> None:
    if not (method := footprint.dequantizable_method) or not footprint.num_quantized_parameters:
        return
    if cause := dequantization_cause(method, settings, is_accelerated):
        sizes = f"from {size_text(footprint.weight_bytes)} to {size_text(loaded_bytes)}"
        findings.warn(f"transformers expands the {method} weights {sizes}, because {cause}. A GGUF keeps its size.")
    elif missing := missing_packages(method, is_accelerated):
        raise unsupported(f"{findings.report.path} is quantized with {method}, and {missing}. Or use a GGUF of it.")


def _suggest_fewer_slots(
    findings: Findings, footprint: Footprint, settings: LoadSettings, context: int, spare_bytes: int
) -> None:
    """Where the slots' windows or recurrent states take most of the cache's memory."""
    for num_slots in range(settings.num_slots - 1, 0, -1):
        longer = memory.fit_context(replace(settings, num_slots=num_slots), footprint.trained_length, spare_bytes)
        if longer >= _LONGER_CONTEXT_FACTOR * context:
            findings.warn(
                f"Each of the {settings.num_slots} parallel replies keeps a cache of its own, which leaves room for "
                f"{context:,} tokens of context. With --parallel {num_slots} there is room for {longer:,}."
            )
            return


def _all_host_bytes() -> int:
    """Not what is free, since another model may be about to be unloaded."""
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def _advice(option_names: set[str], footprint: Footprint) -> str:
    steps = ["Use a smaller model or a smaller quantization, such as a Q4_K_M GGUF"]
    if "load_in_4bit" in option_names and not footprint.is_quantized:
        steps.append("add --load-in-4bit")
    if "cpu_memory" in option_names:
        steps.append("set --cpu-memory to leave the rest on disk")
    return ", or ".join(steps) + "."


# MERGED inspector: Says what a model is and whether it can load, from its headers, before any native code opens it.


def inspect_model(path: Path, registry: Registry, loader_name: str | None, settings: LoadSettings) -> ModelReport:
    """Never raises for a bad model: the report holds the error."""
    return with_memory_estimate(read_headers(path, registry, loader_name, settings), registry, settings)


def with_memory_estimate(report: ModelReport, registry: Registry, settings: LoadSettings) -> ModelReport:
    """It opens none of the model's files."""
    findings = Findings(report.path)
    findings.report = report
    if report.loader:
        with findings.step():
            estimate_memory(findings, registry.named(report.loader), settings)
    return findings.report


def read_headers(path: Path, registry: Registry, loader_name: str | None, settings: LoadSettings) -> ModelReport:
    """The part of a report that does not change with the memory that is free."""
    findings, named = Findings(path), None
    with findings.step():
        named = registry.named(loader_name) if loader_name else None
    with findings.step():
        path, owner = _locate(path, registry, named)
        findings.record(path=path)
        if owner:
            findings.record(format=min(owner.formats, default=None))
            require_usable(_choose(findings, named, owner), settings)
        else:
            _inspect(path, findings, registry, named, settings)
    return findings.report


def _locate(path: Path, registry: Registry, named: LoaderSpec | None) -> tuple[Path, LoaderSpec | None]:
    """The model, and the plugin whose own format it is in."""
    prefers_gguf = named is not None and "gguf" in named.formats
    path = resolve(path, lambda candidate: registry.owner_of(candidate) is not None, prefers_gguf)
    owner = registry.owner_of(path, named)
    if owner and named not in (None, owner) and path.is_dir():  # A folder may hold the model in both formats.
        others = models_in(path, lambda _: False, prefers_gguf)
        if len(others) == 1:
            return others[0], None
    return path, owner


def _inspect(
    path: Path, findings: Findings, registry: Registry, named: LoaderSpec | None, settings: LoadSettings
) -> None:
    if path.is_dir() and is_adapter_folder(path):
        raise adapter_as_model(path, declared_base(path))
    model = HfInspection(path, findings) if path.is_dir() else GgufInspection(path, findings)
    report = findings.report
    if report.format is None or not model.is_text_model:
        return
    if settings.chat_template:
        record_override(findings)
    spec = _choose(findings, named, registry.default_for(report.format, report.purpose))
    with findings.step():
        require_usable(spec, settings)
    with findings.step():
        model.check_for(spec, settings)
    adapter_bytes = 0
    for lora in settings.loras:
        with findings.step():
            adapter_bytes += check_adapter(lora, model.as_base(), bool(settings.options.get("trust_remote_code")))
    findings.record(adapter_bytes=adapter_bytes)


def _choose(findings: Findings, named: LoaderSpec | None, default: LoaderSpec) -> LoaderSpec:
    spec = default
    if named and named is not default:
        with findings.step():
            require_fit(named, str(findings.report.format), findings.report.purpose, default)
            spec = named
    findings.record(loader=spec.name, is_loader_installed=is_installed(spec))
    return spec
