"""Lets a transformers model see: lays a picture out with its processor, and encodes it with its vision tower.

The model's own `forward` merges the features into the text. The arguments that it needs are detected, not looked up by
model name. A trial at load must reproduce the logits of a plain pass, or pictures are turned off.
"""

import inspect
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor, nn

from loaders.pausing import PausableCall
from loaders.transformers.picture_inputs import EncoderOutput, Encoding, ItemSlice, PictureStyle, picture_arguments
from loaders.transformers.picture_processor import NoVisionError, PictureProcessor, split_off_text
from loaders.transformers.sequential import are_same_logits, trial_tokens
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import no_vision_error
from modules.contracts.loader import ForwardItem, PictureData, PictureLayout, PicturePart, PictureSpan
from modules.contracts.pictures import Picture
from modules.contracts.vocabulary import Vocabulary

_MIN_SIDE_FOR_TWO_TOKENS = 64
_TYPE_ARGUMENTS = ("mm_token_type_ids", "token_type_ids")
_TEXT_INPUTS = ("input_ids", "attention_mask", *_TYPE_ARGUMENTS)
_TRIAL_SIZE = (112, 28)  # A strip, since a processor may enlarge it and cut it into tiles.
_TRIAL_GRID = (2, 3)
_MODEL_ERRORS = (TypeError, AttributeError, ValueError, LookupError, RuntimeError)


class Runner(Protocol):
    def forward(self, batch: Sequence[ForwardItem]) -> list[Tensor]: ...

    def rewind(self, slot: int, num_tokens: int) -> int: ...


class _Prepared(NamedTuple):
    inputs: dict[str, Any]  # For the vision tower.
    tokens: Tensor
    positions: Tensor | None


def takes_encodings(model_class: Any) -> bool:
    """Whether `forward` takes precomputed features. If not, it uses cross-attention or re-encodes in each pass."""
    return "mm_encoder_outputs" in inspect.signature(model_class.forward).parameters


class Vision:
    def __init__(
        self,
        model: Any,
        decoder: nn.Module,
        device: torch.device,
        processor: PictureProcessor,
        vocabulary: Vocabulary,
        tokenize: Callable[[str], list[int]],
    ) -> None:
        self._model, self._device, self._processor = model, device, processor
        self._vocabulary, self._tokenize = vocabulary, tokenize
        self._tower = list(set(model.modules()) - set(decoder.modules()))
        self._owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
        token_id = getattr(model.config, "image_token_id", None)
        if not (takes_encodings(model) and hasattr(self._owner, "get_image_features") and token_id is not None):
            raise self._unsupported("its pictures do not enter as tokens of the prompt")
        if token_id >= vocabulary.num_embeddings:
            raise self._unsupported("its token for pictures has no embedding")
        self._tower_arguments = inspect.signature(self._owner.get_image_features).parameters
        self._has_axes = hasattr(self._owner, "get_rope_index")
        self._types_argument = next(
            (n for n in _TYPE_ARGUMENTS if n in inspect.signature(model.forward).parameters), None
        )
        # Token types serve either to find the positions or to make a mask.
        self._style = PictureStyle(token_id, True, None if self._has_axes else self._types_argument)
        if not (anchors := sorted(vocabulary.stop_ids & vocabulary.special_tokens.keys())):
            raise self._unsupported("its tokenizer has no special token that ends a reply")
        self._anchor = anchors[0]

    def prepare(self, picture: Picture) -> tuple[PictureLayout, PictureData]:
        tokens, inputs = self._process([image := self._processor.open(picture)])
        if tokens.count(self._style.token_id) == 1:  # Some encoders squeeze the axis of a single token away, and fail.
            scale = 1 + _MIN_SIDE_FOR_TWO_TOKENS // max(image.size)
            tokens, inputs = self._process([image.resize((scale * image.width, scale * image.height))])
        before, tokens, after = split_off_text(
            tokens, self._anchor, self._vocabulary, self._tokenize, self._style.token_id
        )
        prepared = _Prepared(inputs, torch.tensor(tokens), self._positions(tokens, inputs))
        num_bytes = sum(value.nbytes for value in inputs.values() if isinstance(value, Tensor))
        span = self._span(len(tokens), prepared.positions)
        return PictureLayout(tokens, [span], before, after), PictureData(prepared, num_bytes)

    def encode(self, prepared: _Prepared) -> Generator[None, None, PictureData]:
        call = PausableCall(lambda: self._run_tower(prepared))

        def before_module(*_: object) -> None:
            call.pause_if_due()
            if call.is_cancelled:
                raise CancelledError

        with ExitStack() as hooks:
            for module in self._tower:
                hooks.enter_context(module.register_forward_pre_hook(before_module))
            features = yield from call.steps()
        return PictureData(Encoding(self._style, prepared.tokens, features, prepared.positions), features.nbytes)

    def require_exact(self, runner: Runner) -> None:
        """Checks that chunked prefill with pictures is exact, without the slow vision tower. Leaves slot 0 empty."""
        try:
            self._require_fixed_layout()
            self._require_same_logits(runner)
        except (GramaryeError, *_MODEL_ERRORS) as error:
            cause = (error.__cause__ or error) if isinstance(error, GramaryeError) else error
            raise self._unsupported(f"a trial failed ({type(cause).__name__}: {str(cause)[:200]})") from error
        finally:
            runner.rewind(0, 0)
            if self._has_axes:
                self._owner.rope_deltas = None  # A plain pass sets this, and it would shift later positions.

    def _process(self, images: Sequence[Image.Image]) -> tuple[list[int], dict[str, Any]]:
        """Runs the processor with a special token around each picture, so that none is tokenized as a text's start."""
        anchor = self._vocabulary.special_tokens[self._anchor]
        inputs = self._processor.process(anchor + (self._processor.placeholder + anchor) * len(images), images)
        first, *tokens, last = inputs["input_ids"][0].tolist()
        if not first == last == self._anchor or self._style.token_id not in tokens:
            raise ValueError("the processor rewrites the prompt, or does not match the tokenizer")
        return tokens, {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}

    def _positions(self, tokens: list[int], inputs: dict[str, Any]) -> Tensor | None:
        if not self._has_axes:
            return None
        ids = torch.tensor([tokens])
        types = (ids == self._style.token_id).int()
        positions: Tensor = self._owner.get_rope_index(
            ids, mm_token_type_ids=types, image_grid_thw=inputs["image_grid_thw"]
        )[0]
        return positions[:, 0]

    def _span(self, num_tokens: int, positions: Tensor | None) -> PictureSpan:
        num_positions = num_tokens if positions is None else int(positions.max()) + 1
        return PictureSpan(0, num_tokens, num_positions, is_indivisible=self._style.mask_argument is not None)

    @torch.inference_mode()
    def _run_tower(self, prepared: _Prepared) -> Tensor:
        def on_device(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(self._device, self._model.dtype if value.is_floating_point() else value.dtype)

        inputs = {name: on_device(value) for name, value in prepared.inputs.items() if name in self._tower_arguments}
        output = self._owner.get_image_features(**inputs, return_dict=True)
        shape = int((prepared.tokens == self._style.token_id).sum()), self._model.get_input_embeddings().weight.shape[1]
        levels = [_as_rows(level) for level in (output.pooler_output, *(output.get("deepstack_features") or ()))]
        if any(level.shape != shape for level in levels):
            raise no_vision_error(str(self._unsupported("its encoder does not give one embedding for each token")))
        return torch.stack(levels)

    def _require_fixed_layout(self) -> None:
        """A picture's tokens must not depend on earlier pictures, and only the tower may need its other inputs."""
        image = Image.new("RGB", _TRIAL_SIZE, "teal")
        tokens, inputs = self._process([image])
        if self._process([image, image])[0] != [*tokens, self._anchor, *tokens]:
            raise self._unsupported("a picture's tokens depend on the pictures before it")
        read_by_model = inputs.keys() & inspect.signature(self._model.forward).parameters.keys()
        if unused := sorted(read_by_model - self._tower_arguments.keys()):
            raise self._unsupported(f"its decoder needs {unused[0]}")
        if self._style.mask_argument and tokens[-1] == self._style.token_id:
            raise self._unsupported("no token closes a picture that is read both ways")

    @torch.inference_mode()
    def _require_same_logits(self, runner: Runner) -> None:
        """Compares chunked prefill with one plain pass, on two small fake pictures made of text embeddings."""
        text = [token_id for token_id in trial_tokens(self._model) if token_id != self._style.token_id]
        picture = [*[self._style.token_id] * (_TRIAL_GRID[0] * _TRIAL_GRID[1]), text[0]]
        tokens, starts = [*text[:2], *picture, text[2], *picture, *text[3:]], (2, 3 + len(picture))
        ids = torch.tensor([tokens], device=self._device)
        sources = torch.arange(10, 9 + len(picture), device=self._device)
        features = self._model.get_input_embeddings()(sources)[None].cpu()
        inputs = {}
        if self._has_axes:
            merged = self._model.config.vision_config.spatial_merge_size
            inputs["image_grid_thw"] = torch.tensor([[1, *(merged * side for side in _TRIAL_GRID)]])
        arguments = {name: value.repeat(2, 1).to(self._device) for name, value in inputs.items()}
        if self._types_argument:
            arguments[self._types_argument] = (ids == self._style.token_id).long()
        expected = self._plain_logits(ids, features.repeat(1, 2, 1).to(self._device), arguments)[-len(text[3:]) :]

        encoding = Encoding(self._style, torch.tensor(picture), features, self._positions(picture, inputs))
        span = self._span(len(picture), encoding.positions)
        parts = [PicturePart(encoding, 0, span, start) for start in starts]
        if self._has_axes:  # Compared exactly, since rounding could hide a small error in the logits.
            whole = ItemSlice(ForwardItem(0, tokens, 0, pictures=parts), 0, range(len(tokens)))
            ours = picture_arguments(self._model, [whole], torch.device("cpu"))["position_ids"][:, 0]
            theirs = self._positions(tokens, {"image_grid_thw": inputs["image_grid_thw"].repeat(2, 1)})
            if theirs is None or not torch.equal(ours, theirs):
                raise self._unsupported("a picture's positions depend on more than where it begins")
        cut, shift = starts[1] + (0 if span.is_indivisible else 2), span.num_positions - span.num_tokens
        runner.forward([ForwardItem(0, tokens[:cut], 0, pictures=[part for part in parts if part.offset < cut])])
        rest = ForwardItem(0, tokens[cut:], len(expected), 0, [replace(parts[1], offset=starts[1] - cut)], shift)
        if not self._are_same(runner.forward([rest])[0], expected):
            raise self._unsupported("a prompt that is read in chunks gives other logits than a plain pass")

    def _are_same(self, actual: Tensor, expected: Tensor) -> bool:
        """Whether the logits match. In low precision one close row is enough, as rounding can pick another expert."""
        if self._model.dtype is torch.float32 and not getattr(self._model, "is_quantized", False):
            return are_same_logits(actual, expected, torch.float32)
        return any(are_same_logits(*rows, torch.bfloat16) for rows in zip(actual, expected, strict=True))

    def _plain_logits(self, ids: Tensor, features: Tensor, arguments: dict[str, Any]) -> Tensor:
        """The logits of a plain pass. It also detects whether the model takes features as lists or as one tensor."""

        def run() -> Tensor:
            encoded = EncoderOutput.of(features, self._style)
            logits: Tensor = self._model(input_ids=ids, mm_encoder_outputs=encoded, **arguments).logits[0]
            return logits

        try:
            return run()
        except (TypeError, AttributeError):
            self._style = replace(self._style, takes_lists=False)
            return run()

    def _unsupported(self, cause: str) -> NoVisionError:
        name = type(self._model).__name__
        return NoVisionError(
            f"The transformers loader cannot show pictures to {name}, because {cause}. Try a GGUF of it."
        )


def _as_rows(features: Any) -> Tensor:
    """The features as one matrix in host memory. It is empty if `features` is not a tensor or a list of them."""
    if not all(isinstance(each, Tensor) for each in features):
        return torch.empty(0)
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in features]).cpu()
