"""Inspects a Hugging Face folder."""

from pathlib import Path

from modules.catalog.inspection import hf_sizes
from modules.catalog.inspection.adapters import AdapterBase
from modules.catalog.inspection.files import read_object
from modules.catalog.inspection.findings import Findings, invalid
from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.hf_purpose import check_sentence_modules, find_purpose
from modules.catalog.inspection.hf_quantization import OWN_FORMATS, declared_quantization, quantization_by_tensors
from modules.catalog.inspection.hf_requirements import HfFolder, check_for_loader
from modules.catalog.inspection.hf_vocabulary import inspect_vocabulary
from modules.catalog.inspection.libraries import TransformersTables
from modules.catalog.inspection.weights import (
    Weights,
    entry_file,
    every_safetensors_file,
    loose_safetensors,
    weight_files,
)
from modules.contracts.loader import Footprint, LoaderSpec, LoadSettings


class HfModel:
    def __init__(self, folder: Path, findings: Findings) -> None:
        self._folder, self._findings = folder, findings
        self._config = config = HfConfig(read_object(folder / "config.json"))
        self._tables = TransformersTables()
        self._weights = Weights()
        self._entry = entry_file(folder, config.values)
        self._quantization = declared_quantization(config)
        findings.record(architecture=config.model_type or config.class_name or None)
        findings.record(context_length=config.trained_length)
        self._record_format()
        self.is_text_model = False
        with findings.step():
            findings.record(purpose=find_purpose(folder, config, self._tables))
            self.is_text_model = True
        with findings.step():
            self._read_weights()
            self._record_format()
            findings.record(footprint=self._footprint())
        if not self.is_text_model:
            return
        with findings.step():
            self._check_output_layer()
            check_sentence_modules(folder, findings)
        with findings.step():
            num_embeddings = hf_sizes.embedding_rows(self._weights.shapes) or config.number("vocab_size")
            inspect_vocabulary(folder, config, num_embeddings, findings)

    def as_base(self) -> AdapterBase:
        shapes = {} if self._quantization else self._weights.shapes  # Packed tensors have other shapes.
        return AdapterBase("peft", self._config.model_type, shapes)

    def check_for(self, spec: LoaderSpec, settings: LoadSettings) -> None:
        model = HfFolder(self._folder, self._config, self._weights.shapes, self._entry, self._quantization)
        check_for_loader(model, spec, settings, self._tables, self._findings)

    def _read_weights(self) -> None:
        loose = loose_safetensors(self._folder)
        has_usual_names = any(file.name.startswith(("model.", "model-", "consolidated")) for file in loose)
        if loose and not self._quantization and not has_usual_names:
            sample = Weights()  # Such names are a quantizer's, and any index beside them is the original model's.
            sample.add(loose[0])
            self._quantization = quantization_by_tensors(self._folder, sample.shapes)
        is_packed = bool(loose and self._quantization and self._quantization.method in OWN_FORMATS)
        weights = Weights()
        for file in every_safetensors_file(self._folder) if is_packed else weight_files(self._folder, self._entry):
            weights.add(file)
        self._weights = weights
        self._quantization = self._quantization or quantization_by_tensors(self._folder, weights.shapes)

    def _record_format(self) -> None:
        has_safetensors = bool(loose_safetensors(self._folder))
        method = self._quantization and self._quantization.method
        if method in OWN_FORMATS and has_safetensors:
            self._findings.record(format=method)
        elif self._entry:
            self._findings.record(format="safetensors" if ".safetensors" in self._entry.name else "pytorch")
        elif has_safetensors or any(self._folder.glob("pytorch_model*.bin")):
            self._findings.record(format="safetensors" if has_safetensors else "pytorch")
        self._findings.record(quantization=str(self._quantization) if self._quantization else None)

    def _check_output_layer(self) -> None:
        is_generator = self._findings.report.purpose == "generation"
        if (
            not is_generator
            or self._quantization
            or not hf_sizes.lacks_output_layer(self._config, self._weights.shapes)
        ):
            return
        if self._config.class_name.endswith("Model") and "LMHead" not in self._config.class_name:
            self._findings.record(purpose="embedding")
        elif self._tables.knows(self._config.model_type):
            raise invalid(
                f"{self._folder} has no output layer (lm_head.weight). If the model shares it with the embeddings, "
                "set tie_word_embeddings to true in config.json; otherwise download the model again."
            )

    def _footprint(self) -> Footprint:
        config, weights = self._config, self._weights
        dtype = str(config.values.get("dtype") or config.values.get("torch_dtype"))
        return Footprint(
            weight_bytes=weights.num_bytes,
            num_parameters=weights.num_parameters or weights.num_bytes // (2 if dtype.endswith("16") else 4),
            num_layers=config.num_layers,
            cache_bytes_per_token=config.cache_bytes_per_token,
            trained_length=config.trained_length,
            is_quantized=self._quantization is not None,
        )
