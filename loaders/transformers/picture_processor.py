"""A model's own processor, which resizes a picture and says which tokens take its place."""

import importlib
import importlib.util
import io
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.video_processing_utils import VideoProcessorMixin

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.pictures import Picture
from modules.contracts.vocabulary import Vocabulary

_SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json", "config.json")


class NoVisionError(Exception):
    """The model cannot take pictures in this setup. The message gives the cause and the next step."""


class PictureProcessor:
    def __init__(self, folder: Path, max_size: int) -> None:
        """`max_size` bounds a picture's longer side, in pixels. 0 leaves that to the model."""
        try:
            self._processor = open_processor(folder)
        except Exception as error:  # Each family's processor has errors of its own, and text must still work.
            raise NoVisionError(_explain(error)) from error
        placeholder = getattr(self._processor, "image_token", None)
        if not (placeholder and hasattr(self._processor, "image_processor")):
            raise NoVisionError(f"Its {type(self._processor).__name__} names no placeholder for a picture. Try a GGUF.")
        self.placeholder = str(placeholder)
        template = self._processor.chat_template
        self.template: str | None = template.get("default") if isinstance(template, dict) else template
        self._max_size, self._options = max_size, {}
        given = dict(getattr(self._processor.image_processor, "size", None) or {})
        size = {name: value for name, value in given.items() if value}
        if max_size and list(size) == ["longest_edge"]:  # Such a processor may scale small pictures up to longest_edge.
            self._max_size, self._options = 0, {"size": {"longest_edge": min(max_size, size["longest_edge"])}}

    def open(self, picture: Picture) -> Image.Image:
        image = Image.open(io.BytesIO(picture.data), formats=("PNG", "JPEG")).convert("RGB")
        if self._max_size:
            image.thumbnail((self._max_size, self._max_size), Image.Resampling.LANCZOS)
        return image

    def process(self, text: str, images: Sequence[Image.Image]) -> dict[str, Any]:
        """The model's inputs for a text that has the placeholder once for each picture."""
        try:
            inputs = self._processor(
                text=[text],
                images=[list(images)],
                return_tensors="pt",
                add_special_tokens=False,
                padding=False,
                **self._options,
            )
        except (ValueError, ZeroDivisionError) as error:
            width, height = images[0].size
            message = f"This model cannot take a picture of {width} by {height} pixels ({error}). Crop or resize it."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "messages") from error
        return dict(inputs)


def open_processor(folder: Path) -> Any:
    """As AutoProcessor does, but with an empty video processor, since every real one needs torchvision."""
    settings = [json.loads((folder / name).read_bytes()) for name in _SETTINGS_FILES if (folder / name).is_file()]
    names = [
        *(each.get("processor_class") for each in settings),
        PROCESSOR_MAPPING_NAMES.get(settings[-1]["model_type"]),
    ]
    if not (name := next((name for name in names if name and hasattr(transformers, name)), None)):
        raise LookupError(f"transformers {transformers.__version__} has no processor for it")
    processor_class, no_video = _processor_class(name), VideoProcessorMixin()
    if "video_processor" not in processor_class.get_attributes():
        return processor_class.from_pretrained(folder, trust_remote_code=False)

    def check_class(self: Any, name: str, part: object) -> object:
        return None if part is no_video else processor_class.check_argument_for_proper_class(self, name, part)

    lenient: Any = type(name, (processor_class,), {"check_argument_for_proper_class": check_class})
    return lenient.from_pretrained(folder, trust_remote_code=False, video_processor=no_video)


def _processor_class(name: str) -> Any:
    """The processor class.

    Some need torchvision only for an image processor's helper, which its PIL version has too.
    """
    found = getattr(transformers, name)
    if not getattr(found, "is_dummy", False):
        return found
    module = found.__module__
    original, substitute = (module.replace(".processing_", f".image_processing{kind}_") for kind in ("", "_pil"))
    if original in sys.modules or not importlib.util.find_spec(substitute):
        return found  # Using it raises an error that names what is missing.
    sys.modules[original] = importlib.import_module(substitute)
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        del sys.modules[original]


def split_off_text(
    tokens: list[int], anchor: int, vocabulary: Vocabulary, tokenize: Callable[[str], list[int]], picture_id: int
) -> tuple[str, list[int], str]:
    """Splits the plain text off both ends of a picture's tokens.

    Such text, often line breaks, may merge with the prompt's own when it is tokenized.
    """

    def as_text(edge: list[int], previous: int) -> str:
        spelled = vocabulary.spell(edge).decode(errors="replace")
        name = vocabulary.written(previous).decode()
        # SentencePiece may have put a space before it.
        return next((t for t in (spelled, spelled.removeprefix(" ")) if tokenize(name + t) == [previous, *edge]), "")

    marked = [i for i, token_id in enumerate(tokens) if token_id in vocabulary.special_tokens or token_id == picture_id]
    start, end = marked[0], marked[-1] + 1
    before, after = as_text(tokens[:start], anchor), as_text(tokens[end:], tokens[end - 1])
    return before, tokens[start if before else 0 : end if after else None], after


def _explain(error: Exception) -> str:
    cause = " ".join(str(error).split())[:300]
    if "torchvision" in cause.lower():
        return (
            "Its processor needs torchvision. Install the torchvision that matches your torch, from the same package "
            "index, and load the model again."
        )
    advice = "Install what it names" if isinstance(error, ImportError) else "Download the model's JSON files again"
    return f"Its processor could not be opened ({type(error).__name__}: {cause}). {advice}, and load the model again."
