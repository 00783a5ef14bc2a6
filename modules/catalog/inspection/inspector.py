"""Says what a model is and whether it can load, from its headers, before any native code opens it."""

from pathlib import Path

from loaders.registry import Registry, is_installed, require_fit, require_usable
from modules.catalog.inspection.adapters import adapter_as_model, check_adapter, declared_base
from modules.catalog.inspection.findings import Findings
from modules.catalog.inspection.gguf_model import GgufModel
from modules.catalog.inspection.hf_model import HfModel
from modules.catalog.inspection.layout import is_adapter_folder, resolve
from modules.catalog.inspection.memory_estimate import estimate_memory
from modules.catalog.inspection.report import ModelReport
from modules.contracts.errors import GramaryeError
from modules.contracts.loader import LoaderSpec, LoadSettings


def inspect_model(path: Path, registry: Registry, loader_name: str | None, settings: LoadSettings) -> ModelReport:
    """Never raises for a bad model: the report holds the error."""
    findings = Findings(path)
    with findings.step():
        named = registry.named(loader_name) if loader_name else None
        findings.record(path=_resolve(path, registry, named))
        _inspect(findings, registry, named, settings)
    return findings.report


def _resolve(path: Path, registry: Registry, named: LoaderSpec | None) -> Path:
    if named and not named.file_patterns:  # The folder may hold the model in a plugin's format as well.
        try:
            return resolve(path, is_owned=lambda _: False, prefers_gguf="gguf" in named.formats)
        except GramaryeError:
            if not registry.owner_of(path):
                raise
    return resolve(path, is_owned=lambda candidate: registry.owner_of(candidate) is not None)


def _inspect(findings: Findings, registry: Registry, named: LoaderSpec | None, settings: LoadSettings) -> None:
    path = findings.report.path
    owner = registry.owner_of(path, named)
    if owner and (named in (None, owner) or not (path / "config.json").is_file()):
        findings.record(format=min(owner.formats, default=None))
        require_usable(_choose(findings, named, owner), settings)
        return
    if path.is_dir() and is_adapter_folder(path):
        raise adapter_as_model(path, declared_base(path))
    model = HfModel(path, findings) if path.is_dir() else GgufModel(path, findings)
    report = findings.report
    if report.format is None or not model.is_text_model:
        return
    spec = _choose(findings, named, registry.default_for(report.format, report.purpose))
    with findings.step():
        require_usable(spec, settings)
    with findings.step():
        model.check_for(spec, settings)
    adapter_bytes = 0
    for lora in settings.loras:
        with findings.step():
            adapter_bytes += check_adapter(lora, model.as_base(), bool(settings.options.get("trust_remote_code")))
    estimate_memory(findings, spec, settings, adapter_bytes)


def _choose(findings: Findings, named: LoaderSpec | None, default: LoaderSpec) -> LoaderSpec:
    spec = default
    if named and named is not default:
        with findings.step():
            require_fit(named, str(findings.report.format), findings.report.purpose, default)
            spec = named
    findings.record(loader=spec.name, is_loader_installed=is_installed(spec))
    return spec
