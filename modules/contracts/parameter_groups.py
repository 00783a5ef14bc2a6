"""Each sampling parameter, declared once. The API's fields, presets, the page and the manual come from here."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from modules.contracts.parameter_forms import BAN_BIAS, read_biases, read_list, read_phrases, read_strings

MAX_LISTED_TOKENS = 500_000
MAX_LISTED_NAMES = 256
MAX_BANNED_STRINGS = 50_000
MAX_BANNED_STRING_CHARACTERS = 500
MAX_DRY_RUN_TOKENS = 50
MAX_NEGATIVE_PROMPT_CHARACTERS = 1_000_000
DEFAULT_SAMPLER_ORDER = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry", "top_n_sigma"),
    *("temperature", "dynamic_temperature", "quadratic_sampling"),
    *("top_k", "top_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "tfs", "top_a", "min_p"),
    *("adaptive_p", "mirostat", "xtc", "encoder_repetition_penalty", "no_repeat_ngram"),
)

_ShortText = Annotated[str, Field(max_length=100)]
_Phrase = Annotated[str, Field(max_length=MAX_BANNED_STRING_CHARACTERS)]
_Bias = Annotated[float, Field(ge=BAN_BIAS, le=100)]


@dataclass(frozen=True)
class Slider:
    """The range of the page's slider. The API accepts the field's whole range."""

    low: float
    high: float
    step: float


class ParameterGroup(BaseModel):
    """A group's docstring is its heading. Of a field's spellings, the first that a request has counts."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Shape(ParameterGroup):
    """Temperature and smoothing"""

    temperature: Annotated[float, Slider(0, 2, 0.05)] = Field(
        default=1, ge=0, le=1000, description="Higher is more varied; 0 always takes the likeliest token."
    )
    dynamic_temperature: bool = Field(default=False, description="Adds a temperature that rises with uncertainty.")
    dynatemp_low: Annotated[float, Slider(0, 5, 0.05)] = Field(
        default=1,
        ge=0,
        le=1000,
        validation_alias=AliasChoices("dynatemp_low", "min_temp"),
        description="Its value when one token is certain.",
    )
    dynatemp_high: Annotated[float, Slider(0, 5, 0.05)] = Field(
        default=1,
        ge=0,
        le=1000,
        validation_alias=AliasChoices("dynatemp_high", "max_temp"),
        description="Its value when all are equally likely.",
    )
    dynatemp_exponent: Annotated[float, Slider(0, 5, 0.05)] = Field(
        default=1,
        ge=0,
        le=100,
        validation_alias=AliasChoices("dynatemp_exponent", "temp_exponent"),
        description="Above 1, it stays low for longer.",
    )
    smoothing_factor: Annotated[float, Slider(0, 10, 0.01)] = Field(
        default=0, ge=0, le=100, description="Evens out the best tokens and sinks the rest; 0 is off."
    )
    smoothing_curve: Annotated[float, Slider(1, 10, 0.01)] = Field(
        default=1, ge=0, le=100, description="Above 1, smoothing sinks the tail faster."
    )


class Cutoffs(ParameterGroup):
    """Cut-offs"""

    top_k: Annotated[int, Slider(0, 200, 1)] = Field(
        default=0, ge=-1, description="Keep this many of the likeliest tokens; 0 or -1 keeps all."
    )
    top_p: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=1, ge=0, le=1, description="Keep the likeliest tokens that add up to this probability."
    )
    min_p: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=0, ge=0, le=1, description="Drop tokens less likely than this share of the likeliest."
    )
    top_n_sigma: Annotated[float, Slider(0, 5, 0.05)] = Field(
        default=0,
        ge=-1,
        le=1000,
        validation_alias=AliasChoices("top_n_sigma", "nsigma"),
        description="Keep logits within this many standard deviations of the best; 0 or less is off.",
    )
    typical_p: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=1,
        ge=0,
        le=1,
        validation_alias=AliasChoices("typical_p", "typical"),
        description="Keep this much probability, nearest to the expected surprise.",
    )
    tfs: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=1,
        ge=0,
        le=1,
        validation_alias=AliasChoices("tfs", "tfs_z"),
        description="Tail-free sampling: cut where the sorted probabilities flatten.",
    )
    top_a: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=0, ge=0, le=1, description="Drop tokens below this times the square of the best probability."
    )
    epsilon_cutoff: Annotated[float, Slider(0, 9, 0.01)] = Field(
        default=0, ge=0, le=10_000, description="Drop tokens below this probability, in units of 0.0001."
    )
    eta_cutoff: Annotated[float, Slider(0, 20, 0.01)] = Field(
        default=0, ge=0, le=10_000, description="As epsilon_cutoff, but milder on uncertain steps."
    )


class Repetition(ParameterGroup):
    """Repetition"""

    repetition_penalty: Annotated[float, Slider(1, 1.5, 0.01)] = Field(
        default=1,
        ge=0.001,
        le=1000,
        validation_alias=AliasChoices("repetition_penalty", "rep_pen", "repeat_penalty"),
        description="Above 1, discourages tokens that already appeared.",
    )
    presence_penalty: Annotated[float, Slider(-2, 2, 0.05)] = Field(
        default=0, ge=-100, le=100, description="Taken off the logit of a token that already appeared."
    )
    frequency_penalty: Annotated[float, Slider(-2, 2, 0.05)] = Field(
        default=0, ge=-100, le=100, description="Taken off the logit once for each appearance."
    )
    repetition_penalty_range: Annotated[int, Slider(0, 4096, 64)] = Field(
        default=1024,
        ge=-1,
        validation_alias=AliasChoices("repetition_penalty_range", "penalty_range", "rep_pen_range"),
        description="How many recent tokens those three and DRY see, prompt included; 0 or -1 is all.",
    )
    encoder_repetition_penalty: Annotated[float, Slider(0.8, 1.5, 0.01)] = Field(
        default=1, ge=0.001, le=1000, description="Above 1, favours the prompt's tokens."
    )
    no_repeat_ngram_size: Annotated[int, Slider(0, 20, 1)] = Field(
        default=0, ge=0, le=100, description="Never repeat a run of this many tokens; 0 is off."
    )
    dry_multiplier: Annotated[float, Slider(0, 5, 0.05)] = Field(
        default=0, ge=0, le=100, description="DRY: the penalty for extending a repeated run; 0 is off."
    )
    dry_base: Annotated[float, Slider(1, 4, 0.05)] = Field(
        default=1.75, ge=0, le=100, description="How much that penalty grows with each further token."
    )
    dry_allowed_length: Annotated[int, Slider(1, 20, 1)] = Field(
        default=2, ge=0, le=MAX_DRY_RUN_TOKENS, description="The longest repeated run that DRY leaves alone."
    )
    dry_range: Annotated[int, Slider(0, 4096, 64)] = Field(
        default=0,
        ge=-1,
        validation_alias=AliasChoices("dry_range", "dry_penalty_last_n"),
        description="A window for DRY alone; 0 follows repetition_penalty_range, -1 is all.",
    )
    dry_sequence_breakers: Annotated[tuple[_ShortText, ...], BeforeValidator(read_strings)] = Field(
        default=("\n", ":", '"', "*"),
        max_length=MAX_LISTED_NAMES,
        description="A token that holds one of these ends a run.",
    )


class Surprise(ParameterGroup):
    """XTC, Mirostat and adaptive-p"""

    xtc_probability: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=0, ge=0, le=1, description="How often XTC removes the likeliest tokens."
    )
    xtc_threshold: Annotated[float, Slider(0, 0.5, 0.01)] = Field(
        default=0.1, ge=0, le=1, description="Of the tokens this likely or more, only the least stays."
    )
    mirostat_mode: Annotated[int, Slider(0, 2, 2)] = Field(
        default=0, ge=0, le=2, description="2 holds the surprise per token steady; 0 and 1 are off."
    )
    mirostat_tau: Annotated[float, Slider(0, 10, 0.1)] = Field(
        default=5, ge=0, le=100, description="The surprise that it aims at, in bits."
    )
    mirostat_eta: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=0.1, ge=0, le=10, description="How fast it corrects itself."
    )
    adaptive_target: Annotated[float, Slider(0, 1, 0.01)] = Field(
        default=0, ge=-1, le=1, description="Prefer tokens of about this probability; 0 or less is off."
    )
    adaptive_decay: Annotated[float, Slider(0, 0.99, 0.01)] = Field(
        default=0.9, ge=0, le=1, description="Higher makes it remember earlier draws for longer."
    )


class Guidance(ParameterGroup):
    """Guidance and bans"""

    guidance_scale: Annotated[float, Slider(0, 3, 0.05)] = Field(
        default=1, ge=-100, le=100, description="Above 1, steers away from negative_prompt, at twice the work."
    )
    negative_prompt: str = Field(
        default="", max_length=MAX_NEGATIVE_PROMPT_CHARACTERS, description="The text to steer away from."
    )
    logit_bias: Annotated[dict[int, _Bias], BeforeValidator(read_biases)] = Field(
        default_factory=dict,
        max_length=MAX_LISTED_TOKENS,
        description="Added to the logits of these token ids; -100 bans a token.",
    )
    banned_tokens: Annotated[tuple[int, ...], BeforeValidator(read_list)] = Field(
        default=(),
        max_length=MAX_LISTED_TOKENS,
        validation_alias=AliasChoices("banned_tokens", "custom_token_bans"),
        description="Token ids that are never written.",
    )
    banned_strings: Annotated[tuple[_Phrase, ...], BeforeValidator(read_phrases)] = Field(
        default=(),
        max_length=MAX_BANNED_STRINGS,
        description="Phrases that are never written, in upper or lower case; one on each line.",
    )
    ignore_eos: bool = Field(
        default=False,
        validation_alias=AliasChoices("ignore_eos", "ban_eos_token"),
        description="Never draw a stop token.",
    )
    min_tokens: Annotated[int, Slider(0, 512, 1)] = Field(
        default=0,
        ge=0,
        validation_alias=AliasChoices("min_tokens", "min_length"),
        description="Draw no stop token before this many tokens.",
    )


class Drawing(ParameterGroup):
    """Order and seed"""

    do_sample: bool = Field(default=True, description="Off always takes the likeliest token, after the penalties.")
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="Makes the draws repeatable; -1 or none is random."
    )
    temperature_last: bool = Field(default=False, description="Run temperature and smoothing after all other samplers.")
    sampler_priority: Annotated[tuple[_ShortText, ...], BeforeValidator(read_list)] = Field(
        default=DEFAULT_SAMPLER_ORDER,
        max_length=MAX_LISTED_NAMES,
        description="The order of the samplers. Those left out run first; unknown names are skipped.",
    )
    penalty_alpha: float = Field(
        default=0, ge=0, description="Contrastive search, which is not supported: only 0 is accepted."
    )
