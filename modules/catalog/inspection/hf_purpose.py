"""Tells what a Hugging Face model is for."""

import re
from pathlib import Path

from modules.catalog.inspection.files import is_present, read_json, read_object
from modules.catalog.inspection.findings import Findings, invalid, wrong_kind
from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.libraries import TransformersTables
from modules.catalog.inspection.weights import Weights
from modules.contracts.loader import Purpose

_KINDS_BY_CLASS = (
    (r"For(Sequence|Token)Classification$|RewardModel$", "a classifier, reranker or reward model"),
    (r"For(QuestionAnswering|MultipleChoice)$", "a model that picks an answer out of a text"),
)
_KINDS_BY_TASK = (
    (("SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION", "TEXT_TO_WAVEFORM", "TEXT_TO_SPECTROGRAM"), "a speech model"),
    (("SEQ_TO_SEQ_CAUSAL_LM",), "an encoder-decoder model"),
    (("IMAGE_CLASSIFICATION", "ZERO_SHOT_IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "IMAGE"), "an image model"),
)


def find_purpose(folder: Path, config: HfConfig, tables: TransformersTables) -> Purpose:
    model_type, class_name = config.model_type, config.class_name
    if "_diffusers_version" in config.values:
        raise wrong_kind(folder, f"part of a diffusion model ({config.values.get('_class_name')})")
    for pattern, kind in _KINDS_BY_CLASS:
        if re.search(pattern, class_name):
            raise wrong_kind(folder, f"{kind} ({class_name})")
    if is_present(folder / "modules.json"):
        return "embedding"
    is_decoder = bool(config.values.get("is_decoder")) or class_name.endswith(("ForCausalLM", "LMHeadModel"))
    is_two_part = config.values.get("is_encoder_decoder") or class_name.endswith("ForConditionalGeneration")
    is_causal = tables.has("CAUSAL_LM", model_type)
    if is_causal and (is_decoder or config.is_composite):
        return "generation"
    if class_name.endswith("ForMaskedLM") or (tables.has("MASKED_LM", model_type) and not is_two_part):
        return "embedding"
    if (is_causal and not is_two_part) or is_multimodal_decoder(config, tables):
        return "generation"
    _refuse_other_tasks(folder, config, tables)
    remote_classes = config.section("auto_map")
    is_remote_encoder = "AutoModel" in remote_classes and "AutoModelForCausalLM" not in remote_classes
    return "embedding" if is_remote_encoder and not is_decoder and not is_two_part else "generation"


def is_multimodal_decoder(config: HfConfig, tables: TransformersTables) -> bool:
    """A causal language model inside a vision-language wrapper, which writes from plain tokens too."""
    has_encoder = config.values.get("is_encoder_decoder") or config.text_part.get("is_encoder_decoder")
    is_seq2seq = has_encoder or tables.has("SEQ_TO_SEQ_CAUSAL_LM", config.model_type)
    return tables.has("IMAGE_TEXT_TO_TEXT", config.model_type) and not is_seq2seq


def check_sentence_modules(folder: Path, findings: Findings) -> None:
    """A sentence-transformers model keeps its pooling in subfolders, which a download of the top files misses."""
    if folder.name.startswith("0_") and is_present(folder.parent / "modules.json"):
        findings.warn(f"The pooling that {folder.parent} declares is not used. Move {folder.name}'s files up into it.")
    path = folder / "modules.json"
    modules = read_json(path) if is_present(path) else []
    if not isinstance(modules, list) or not all(isinstance(m, dict) and {"type", "path"} <= m.keys() for m in modules):
        raise invalid(f"{path} is not a list of sentence-transformers modules. Download it again.")
    usual_length = HfConfig(read_object(folder / "sentence_bert_config.json")).number("max_seq_length")
    if not usual_length:  # Newer releases keep it with the tokenizer, where a vast number means that none is set.
        usual_length = HfConfig(read_object(folder / "tokenizer_config.json")).number("model_max_length")
    if modules and usual_length and usual_length <= (findings.report.context_length or 2**31):
        findings.record(context_length=usual_length)
    for module in modules:
        if str(module["type"]).endswith((".Pooling", ".Dense")):
            read_json(folder / module["path"] / "config.json")
            if is_present(weights := folder / module["path"] / "model.safetensors"):
                Weights().add(weights)


def _refuse_other_tasks(folder: Path, config: HfConfig, tables: TransformersTables) -> None:
    model_type, name = config.model_type, config.class_name or config.model_type
    for tasks, kind in _KINDS_BY_TASK:
        if any(tables.has(task, model_type) for task in tasks):
            raise wrong_kind(folder, f"{kind} ({name})")
    if config.values.get("is_encoder_decoder"):
        raise wrong_kind(folder, f"an encoder-decoder model ({name})")
