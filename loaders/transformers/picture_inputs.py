"""The arguments that bring encoded pictures into one forward pass of a transformers model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

from modules.contracts.loader import ForwardItem


@dataclass(frozen=True)
class PictureStyle:
    """How a model takes pictures."""

    token_id: int  # Each token with this id is replaced by a row of features.
    takes_lists: bool  # Features come as a list with a matrix for each picture, and not as one tensor.
    mask_argument: str | None  # The argument for the token types from which the model builds a bidirectional mask.


@dataclass(frozen=True)
class Encoding:
    """One encoded picture in host memory. It has a single span, which covers all the tokens of its layout."""

    style: PictureStyle
    tokens: Tensor
    # Of shape (levels, rows, width): the embeddings, then the DeepStack features for each early layer.
    features: Tensor
    positions: Tensor | None  # Of shape (axes, tokens), relative to the picture's start. Only for M-RoPE models.


class ItemSlice(NamedTuple):
    """Tokens of one item that lie side by side in a pass."""

    item: ForwardItem
    num_cached: int  # Before the item.
    tokens: range  # Among the item's.


@dataclass
class EncoderOutput(ModelOutput):
    pooler_output: Any = None
    deepstack_features: Any = None

    @classmethod
    def of(cls, features: Tensor, style: PictureStyle) -> dict[str, "EncoderOutput"]:
        embeddings, *deeper = ([level] if style.takes_lists else level[None] for level in features)
        return {"image": cls(embeddings, deeper)}


def needs_own_pass(item: ForwardItem) -> bool:
    """Whether the item needs a bidirectional mask. A model builds one per pass, which fits only one sequence."""
    return any(part.span.is_indivisible for part in item.pictures)


def picture_arguments(model: Any, pieces: Sequence[ItemSlice], device: torch.device) -> dict[str, Any]:
    """The model's keyword arguments for a pass in which some item has pictures."""
    encodings: list[Encoding] = [part.encoding for piece in pieces for part in piece.item.pictures]
    style, positions = encodings[0].style, [_positions(piece) for piece in pieces]
    num_axes = max(map(len, positions))
    position_ids = torch.cat([each.expand(num_axes, -1) for each in positions], 1)
    arguments: dict[str, Any] = {"position_ids": (position_ids[:, None] if num_axes > 1 else position_ids).to(device)}
    features = torch.cat([_features(model, piece, encodings[0]) for piece in pieces], 1)
    if features.shape[1]:
        arguments["mm_encoder_outputs"] = EncoderOutput.of(features.to(device), style)
    if style.mask_argument:  # The mask is indexed by position in the sequence, so cached tokens need types too.
        item, num_cached, _ = pieces[0]
        types = torch.cat([torch.zeros(num_cached, dtype=torch.bool), _are_features(item, style)])
        arguments[style.mask_argument] = types[None].to(device, torch.long)
    return arguments


def _positions(piece: ItemSlice) -> Tensor:
    item, num_cached, tokens = piece
    positions = torch.arange(len(item.tokens))[None] + num_cached + item.position_shift
    shift = item.position_shift
    for part in item.pictures:
        if (own := part.encoding.positions) is not None:
            start, end = max(0, part.offset), min(len(item.tokens), part.offset + part.span.num_tokens)
            positions = positions.expand(len(own), -1).clone()
            positions[:, start:end] = num_cached + shift + part.offset + own[:, start - part.offset : end - part.offset]
            positions[:, end:] += part.span.num_positions - part.span.num_tokens
            shift += part.span.num_positions - part.span.num_tokens
    return positions[:, tokens.start : tokens.stop]


def _are_features(item: ForwardItem, style: PictureStyle) -> Tensor:
    in_picture = torch.zeros(len(item.tokens), dtype=torch.bool)
    for part in item.pictures:
        in_picture[max(0, part.offset) : part.offset + part.span.num_tokens] = True
    return in_picture & (torch.tensor(item.tokens) == style.token_id)


def _features(model: Any, piece: ItemSlice, like: Encoding) -> Tensor:
    """A feature row for each picture token. One that is outside any picture, as in a raw prompt, gets its embedding."""
    item, _, tokens = piece
    token_id, (num_levels, _, width) = like.style.token_id, like.features.shape
    has_id = torch.tensor(item.tokens) == token_id
    rows = like.features.new_zeros(num_levels, int(has_id.sum()), width)
    is_feature = _are_features(item, like.style)[has_id]
    if not is_feature.all():
        embeddings = model.get_input_embeddings()
        rows[0] = embeddings(torch.tensor([token_id], device=model.device)).to(rows)
    if item.pictures:
        rows[:, is_feature] = torch.cat(
            [_rows_within(p.encoding, p.offset, len(item.tokens)) for p in item.pictures], 1
        )
    return rows[:, int(has_id[: tokens.start].sum()) : int(has_id[: tokens.stop].sum())]


def _rows_within(encoding: Encoding, offset: int, num_tokens: int) -> Tensor:
    has_id = encoding.tokens == encoding.style.token_id
    return encoding.features[:, int(has_id[: max(0, -offset)].sum()) : int(has_id[: num_tokens - offset].sum())]
