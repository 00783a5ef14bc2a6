"""Memory needed against memory free."""

from dataclasses import replace

import psutil

from loaders import memory
from loaders.dequantization import dequantization_cause, missing_packages
from modules.catalog.inspection.findings import Findings, size_text, unsupported
from modules.catalog.inspection.libraries import is_built_for_cpu
from modules.catalog.inspection.report import MemoryEstimate
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import Footprint, LoaderSpec, LoadSettings

_LONGER_CONTEXT_FACTOR = 3  # A smaller gain is not worth a warning.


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
