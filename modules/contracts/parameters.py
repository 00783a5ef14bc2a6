"""Sampling parameters, each declared once: the API's fields and the page's controls come from here."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

BAN_BIAS = -100
MAX_LISTED_TOKENS = 500_000


@dataclass(frozen=True)
class Slider:
    """The span that the page offers; the API accepts the field's whole range."""

    low: float
    high: float
    step: float


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: Annotated[float, Slider(0, 2, 0.05)] = Field(
        default=1, ge=0, le=1000, description="Higher is more varied; 0 always takes the likeliest token."
    )
    top_k: Annotated[int, Slider(0, 200, 1)] = Field(
        default=0, ge=-1, description="Keep this many of the likeliest tokens; 0 keeps all."
    )
    top_p: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=1, ge=0, le=1, description="Keep the likeliest tokens that add up to this probability."
    )
    min_p: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest."
    )
    repetition_penalty: Annotated[float, Slider(1, 1.5, 0.01)] = Field(
        default=1, ge=0.001, le=1000, description="Above 1, discourages tokens that already appeared."
    )
    repetition_penalty_range: int = Field(
        default=1024, ge=0, description="How many recent tokens the penalty sees, prompt included; 0 is all."
    )
    logit_bias: dict[int, Annotated[float, Field(ge=BAN_BIAS, le=100)]] = Field(
        default_factory=dict,
        max_length=MAX_LISTED_TOKENS,
        description="Added to the logits of these token ids; -100 bans a token.",
    )
    banned_tokens: tuple[int, ...] = Field(
        default=(), max_length=MAX_LISTED_TOKENS, description="Token ids that are never written."
    )
    ignore_eos: bool = Field(default=False, description="Never draw a stop token.")
    min_tokens: int = Field(default=0, ge=0, description="Draw no stop token before this many tokens.")
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="Makes the draws repeatable; -1 or none is random."
    )
