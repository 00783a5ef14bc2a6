"""Inspects a Hugging Face model folder, and checks it against what the chosen loader needs."""

from dataclasses import dataclass, replace
from pathlib import Path

from loaders.registry import is_package_installed, package_version
from modules.contracts.loader import Footprint, LoaderSpec, LoadSettings
from modules.models.inspection import hf_config
from modules.models.inspection.adapters import AdapterBase
from modules.models.inspection.files import is_present, read_object, require_plain_utf8
from modules.models.inspection.hf_config import ConfigMismatch, HfConfig, check_sentence_modules, find_purpose
from modules.models.inspection.hf_quantization import (
    EXLLAMA_FORMATS,
    Quantization,
    declared_quantization,
    quantization_by_tensors,
    require_library,
    with_quantized_parameters,
)
from modules.models.inspection.hf_weights import (
    SAFETENSORS_INDEX,
    Shapes,
    WeightFiles,
    entry_file,
    every_safetensors_file,
    loose_safetensors,
    weight_files,
)
from modules.models.inspection.libraries import (
    UPGRADE_TRANSFORMERS,
    TransformersSupport,
    build_with_transformers,
    transformers_support,
)
from modules.models.inspection.report import ReportBuilder, invalid, join_names, pickle_refusal, unsupported, wrong_kind
from modules.models.inspection.tokenizer import inspect_hf_tokenizer

_EXLLAMA_PACKAGES = ("exllamav2", "exllamav3")
_MAX_LAYERS = 4096  # No real model has more, and building them would take too long.
_WHOLE_NUMBER_KEYS = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
_STRICT_JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_MISMATCH_WARNING = "If the model fails or writes nonsense, its config and its weights come from different models."
_MISMATCH_ADVICE = (
    "The config and the weights come from different models, as happens in merges. Correct config.json, "
    "or take the one that belongs to these weights."
)


class HfInspection:
    """Reads the folder into the report when it is created. `check_for` then adds the checks of one loader."""

    def __init__(self, folder: Path, builder: ReportBuilder) -> None:
        self._folder, self._builder = folder, builder
        self._config = config = HfConfig(read_object(folder / "config.json"))
        self._support = transformers_support()
        self._weights = WeightFiles()
        self._entry = entry_file(folder, config.values)
        self._quantization = declared_quantization(config)
        builder.record(architecture=config.model_type or config.class_name or None)
        builder.record(context_length=config.trained_length)
        self._record_format()
        self.is_text_model = False
        with builder.step():
            builder.record(purpose=find_purpose(folder, config, self._support))
            self.is_text_model = True
        with builder.step():
            self._read_weights()
            self._record_format()
            builder.record(footprint=self._footprint())
        if not self.is_text_model:
            return
        with builder.step():
            self._check_output_layer()
            check_sentence_modules(folder, builder)
        with builder.step():
            num_embeddings = hf_config.embedding_rows(self._weights.shapes) or config.number("vocab_size")
            inspect_hf_tokenizer(folder, config, num_embeddings, builder)

    def as_base(self) -> AdapterBase:
        shapes = {} if self._quantization else self._weights.shapes  # Packed tensors have other shapes.
        return AdapterBase("peft", self._config.model_type, shapes)

    def check_for(self, spec: LoaderSpec, settings: LoadSettings) -> None:
        model = _HfFolder(self._folder, self._config, self._weights.shapes, self._entry, self._quantization)
        _check_for_loader(model, spec, settings, self._support, self._builder)

    def _read_weights(self) -> None:
        loose = loose_safetensors(self._folder)
        has_usual_names = any(file.name.startswith(("model.", "model-", "consolidated")) for file in loose)
        if loose and not self._quantization and not has_usual_names:
            # Unusual names come from a quantizer, and any index beside them is the original model's.
            sample = WeightFiles()
            sample.add(loose[0])
            self._quantization = quantization_by_tensors(self._folder, sample.shapes)
        is_packed = bool(loose and self._quantization and self._quantization.method in EXLLAMA_FORMATS)
        weights = WeightFiles()
        for file in every_safetensors_file(self._folder) if is_packed else weight_files(self._folder, self._entry):
            weights.add(file)
        self._weights = weights
        self._quantization = self._quantization or quantization_by_tensors(self._folder, weights.shapes)

    def _record_format(self) -> None:
        has_safetensors = bool(loose_safetensors(self._folder))
        method = self._quantization and self._quantization.method
        if method in EXLLAMA_FORMATS and has_safetensors:
            self._builder.record(format=method)
        elif self._entry:
            self._builder.record(format="safetensors" if ".safetensors" in self._entry.name else "pytorch")
        elif has_safetensors or any(self._folder.glob("pytorch_model*.bin")):
            self._builder.record(format="safetensors" if has_safetensors else "pytorch")
        self._builder.record(quantization=str(self._quantization) if self._quantization else None)

    def _check_output_layer(self) -> None:
        is_generator = self._builder.report.purpose == "generation"
        if (
            not is_generator
            or self._quantization
            or not hf_config.lacks_output_layer(self._config, self._weights.shapes)
        ):
            return
        if self._config.class_name.endswith("Model") and "LMHead" not in self._config.class_name:
            self._builder.record(purpose="embedding")
        elif self._support.knows(self._config.model_type):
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


@dataclass(frozen=True)
class _HfFolder:
    """What the checks of a loader need to know about the folder."""

    path: Path
    config: HfConfig
    shapes: Shapes
    entry: Path | None  # The weights file or index from which transformers starts.
    quantization: Quantization | None


def _check_for_loader(
    model: _HfFolder, spec: LoaderSpec, settings: LoadSettings, support: TransformersSupport, builder: ReportBuilder
) -> None:
    is_trusted = bool(settings.options.get("trust_remote_code"))
    if builder.report.format == "pytorch" and not is_trusted:
        with builder.step():
            raise pickle_refusal(model.path)
    if any(name in spec.packages for name in _EXLLAMA_PACKAGES):
        _check_for_exllama(model, spec, builder)
    elif "transformers" in spec.packages:
        if footprint := builder.report.footprint:
            builder.record(footprint=_footprint_in_transformers(model, footprint))
        _check_for_transformers(model, is_trusted, support, builder)
        _check_vision(model, support, builder)
    else:
        return  # A plugin loader makes its own checks.
    _require_tokenizer(model.path, builder)
    for name in _STRICT_JSON_FILES:
        require_plain_utf8(model.path / name)


def _check_for_exllama(model: _HfFolder, spec: LoaderSpec, builder: ReportBuilder) -> None:
    """Leaves the architecture check to the loader, since importing ExLlama may compile kernels for minutes."""
    if model.quantization and model.quantization.method not in spec.formats:
        message = f"{model.path} is quantized with {model.quantization.method}, which {spec.name} cannot read."
        raise unsupported(f"{message} Use --loader transformers.")
    if not model.config.class_name:
        raise invalid(f"{model.path / 'config.json'} lists no architectures. Download it again.")
    for mismatch in hf_config.config_mismatches(model.config, model.shapes):
        builder.warn(f"config.json says {mismatch.claim}. {_MISMATCH_WARNING}")


def _footprint_in_transformers(model: _HfFolder, footprint: Footprint) -> Footprint:
    config = model.config
    if model.quantization:
        footprint = with_quantized_parameters(footprint, config, model.shapes, model.quantization.method)
        if not footprint.dequantizable_method:
            return footprint  # The shapes of packed tensors say nothing about the KV cache.
    cache_bytes = hf_config.cache_bytes_per_token(config, model.shapes)
    return replace(footprint, cache_bytes_per_token=cache_bytes or footprint.cache_bytes_per_token)


def _check_for_transformers(
    model: _HfFolder, is_trusted: bool, support: TransformersSupport, builder: ReportBuilder
) -> None:
    is_native = _check_architecture(model, is_trusted, support, builder)
    if model.quantization:
        require_library(model.path, model.quantization, support)
    if model.entry is None and builder.report.footprint:
        names = join_names(file.name for file in loose_safetensors(model.path) or model.path.glob("pytorch_model*.bin"))
        raise invalid(
            f"{model.path} has {names}, but neither model.safetensors nor the list of shards, {SAFETENSORS_INDEX}. "
            "Download the one that is missing from the model's repository."
        )
    if model.entry and model.entry.suffix == ".json":
        require_plain_utf8(model.entry)
    for key in _WHOLE_NUMBER_KEYS if is_native else ():
        if isinstance(value := model.config.text_part.get(key), str | float):
            message = f"In {model.path}, config.json gives {key} as {value!r}."
            raise invalid(f"{message} Write a whole number, with no quotes and no decimal point.")
    for mismatch in hf_config.config_mismatches(model.config, model.shapes):
        if is_native:
            _refuse_fatal_mismatch(model, mismatch, builder.report.purpose == "generation")
        builder.warn(f"config.json says {mismatch.claim}. {_MISMATCH_WARNING}")


def _check_vision(model: _HfFolder, support: TransformersSupport, builder: ReportBuilder) -> None:
    """Fine-tunes of a vision-language model often keep its config, but not its vision tower or its processor."""
    has_tower = hf_config.has_vision_tower(model.config, model.shapes)
    if builder.report.purpose != "generation" or not has_tower:
        return
    if not support.has("IMAGE_TEXT_TO_TEXT", model.config.model_type):
        return
    if any(is_present(model.path / name) for name in _PROCESSOR_FILES):
        builder.record(sees=True)
    else:
        builder.warn(
            f"The model cannot see pictures, because {model.path} has no {_PROCESSOR_FILES[0]}. "
            "Copy that file there from the model's repository, or from its base model's."
        )


def _check_architecture(
    model: _HfFolder, is_trusted: bool, support: TransformersSupport, builder: ReportBuilder
) -> bool:
    """Returns whether transformers' own code will run the model."""
    model_type, is_generator = model.config.model_type, builder.report.purpose == "generation"
    auto_map = model.config.section("auto_map")
    auto_class = "AutoModelForCausalLM" if is_generator else "AutoModel"
    writes_text = support.has("CAUSAL_LM", model_type) or support.has("IMAGE_TEXT_TO_TEXT", model_type)
    is_known = writes_text if is_generator else support.knows(model_type)
    if is_trusted and auto_class in auto_map:
        _require_code(model.path, [auto_map[name] for name in ("AutoConfig", auto_class) if name in auto_map])
        return False
    if not support.is_available:
        builder.warn(f"Whether the installed transformers knows the architecture {model_type} could not be checked.")
        return False
    if is_known:
        return True
    if auto_class in auto_map:
        raise unsupported(
            f"{model.path} needs its own Python code ({auto_map[auto_class]}), since transformers does not know the "
            f"architecture {model_type}. That is remote code: read it, and add --trust-remote-code if you trust it."
        )
    if model_type is None:
        raise invalid(
            f"{model.path / 'config.json'} names no model_type. Download it again from the model's repository."
        )
    name = model.config.class_name or model_type
    if support.knows(model_type):
        raise wrong_kind(model.path, f"a model that does not write text ({name})")
    library = f"the installed transformers {package_version('transformers')}"
    raise unsupported(
        f"{model.path} has the architecture {model_type!r}, too new for {library}. {UPGRADE_TRANSFORMERS}"
    )


def _refuse_fatal_mismatch(model: _HfFolder, mismatch: ConfigMismatch, is_generator: bool) -> None:
    """Raises if the mismatch would stop a load. This builds the model, which takes seconds, so it is done rarely."""
    if mismatch.measure is None:
        return
    problem = f"In {model.path}, config.json says {mismatch.claim}."
    if model.config.num_layers > _MAX_LAYERS:
        raise invalid(f"{problem} {_MISMATCH_ADVICE}")
    if (built := build_with_transformers(model.config.values, is_generator)) is None:
        return
    if built.error:
        raise invalid(f"{problem} transformers cannot build such a model ({built.error}). {_MISMATCH_ADVICE}")
    expected = mismatch.measure({name: tuple(shape) for name, shape in built.shapes.items()})
    if expected and expected != mismatch.measure(model.shapes):
        raise invalid(f"{problem} {_MISMATCH_ADVICE}")


def _require_code(folder: Path, references: list[object]) -> None:
    for reference in map(str, references):
        file = folder / f"{reference.rpartition('.')[0]}.py"
        if "--" not in reference and not file.is_file():  # With "--" it names another repository.
            raise invalid(f"{folder} lacks {file.name}, the code that config.json names. Download it into the folder.")


def _require_tokenizer(folder: Path, builder: ReportBuilder) -> None:
    if is_present(folder / "tokenizer.json"):
        return
    advice = "Copy tokenizer.json there from the model's repository, or from its base model's."
    is_word_piece = builder.report.purpose == "embedding" and is_present(folder / "vocab.txt")
    if is_word_piece or (is_present(folder / "vocab.json") and is_present(folder / "merges.txt")):
        return
    if not (files := sorted(folder.glob("*.model"))):
        raise invalid(f"{folder} has no usable tokenizer. {advice}")
    if not any(map(is_package_installed, ("sentencepiece", "tiktoken"))):
        message = f"{folder} has its tokenizer only as {files[0].name}, and the library for that is not installed."
        raise unsupported(f"{message} {advice} Or run: pip install sentencepiece protobuf")
