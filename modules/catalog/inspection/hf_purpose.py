"""Tells what a Hugging Face model is for."""

import re
from pathlib import Path

from modules.catalog.inspection.files import is_present
from modules.catalog.inspection.findings import wrong_kind
from modules.catalog.inspection.hf_config import HfConfig
from modules.catalog.inspection.libraries import TransformersTables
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
    if (is_causal and not is_two_part) or tables.has("IMAGE_TEXT_TO_TEXT", model_type):
        return "generation"
    _refuse_other_tasks(folder, config, tables)
    remote_classes = config.section("auto_map")
    is_remote_encoder = "AutoModel" in remote_classes and "AutoModelForCausalLM" not in remote_classes
    return "embedding" if is_remote_encoder and not is_decoder and not is_two_part else "generation"


def _refuse_other_tasks(folder: Path, config: HfConfig, tables: TransformersTables) -> None:
    model_type, name = config.model_type, config.class_name or config.model_type
    for tasks, kind in _KINDS_BY_TASK:
        if any(tables.has(task, model_type) for task in tasks):
            raise wrong_kind(folder, f"{kind} ({name})")
    if config.values.get("is_encoder_decoder"):
        raise wrong_kind(folder, f"an encoder-decoder model ({name})")
