"""Tells which of a request's sampling parameters can change its reply. Only those need the server's support."""

from collections.abc import Collection

from modules.contracts.parameter_groups import DEFAULT_SAMPLER_ORDER
from modules.contracts.parameters import SamplingParams
from modules.store.presets import BUILT_IN_PRESETS, DEFAULT_PRESET, OLLAMA_SAMPLING

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# Each key has an effect only if one of the parameters in its value is set.
_SWITCHES = {
    **dict.fromkeys(("dynatemp_low", "dynatemp_high", "dynatemp_exponent"), ("dynamic_temperature",)),
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"), ("dry_multiplier",)),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta"), ("mirostat_mode",)),
    "smoothing_curve": ("smoothing_factor",),
    "repetition_penalty_range": (*_PENALTIES, "dry_multiplier"),
    "xtc_threshold": ("xtc_probability",),
    "adaptive_decay": ("adaptive_target",),
    "negative_prompt": ("guidance_scale",),
}
_OFF_BELOW_ZERO = ("top_k", "top_n_sigma", "adaptive_target")
# These never remove the likeliest token, so greedy decoding does not notice them.
_KEEPING_THE_BEST = {
    *("temperature", "top_k", "top_p", "min_p", "top_n_sigma", "tfs", "top_a", "epsilon_cutoff", "eta_cutoff"),
    *("dynamic_temperature", "smoothing_factor"),
}
_PARAMETERS_OF_STAGES = {
    "dry": "dry_multiplier",
    "quadratic_sampling": "smoothing_factor",
    "adaptive_p": "adaptive_target",
    "mirostat": "mirostat_mode",
    "xtc": "xtc_probability",
    "no_repeat_ngram": "no_repeat_ngram_size",
}
_ORDER_PARAMETERS = ("sampler_priority", "temperature_last")


def asks_for_greedy(sampling: SamplingParams) -> bool:
    return not sampling.do_sample or sampling.temperature == 0


def parameters_in_effect(sampling: SamplingParams) -> list[str]:
    changed = sampling.model_dump(exclude_defaults=True).keys() - {"do_sample", *_ORDER_PARAMETERS}
    changed -= {name for name in _OFF_BELOW_ZERO if getattr(sampling, name) < 0}
    changed -= {"seed"} if sampling.seed == -1 else set()
    changed -= {"mirostat_mode"} if sampling.mirostat_mode == 1 else set()
    changed -= _KEEPING_THE_BEST if asks_for_greedy(sampling) else set()
    names = [name for name in SamplingParams.model_fields if name in changed]
    names = [name for name in names if changed & {*_SWITCHES.get(name, [name])}]
    stages = [stage for stage in sampler_order(sampling) if _PARAMETERS_OF_STAGES.get(stage, stage) in changed]
    if stages != sorted(stages, key=DEFAULT_SAMPLER_ORDER.index):
        names.append("temperature_last" if sampling.temperature_last else "sampler_priority")
    return names


def unsupported_defaults(sampling: SamplingParams, supported: Collection[str]) -> list[str]:
    """The unsupported parameters that equal our default preset or Ollama's defaults, so may not be a user's choice."""
    defaults, in_effect = {**OLLAMA_SAMPLING, **BUILT_IN_PRESETS[DEFAULT_PRESET]}, parameters_in_effect(sampling)
    return [name for name in in_effect if name not in supported and getattr(sampling, name) == defaults.get(name)]


def sampler_order(sampling: SamplingParams) -> list[str]:
    listed = [stage for stage in dict.fromkeys(sampling.sampler_priority) if stage in DEFAULT_SAMPLER_ORDER]
    order = [stage for stage in DEFAULT_SAMPLER_ORDER if stage not in listed] + listed
    last = ("temperature", "dynamic_temperature", "quadratic_sampling") if sampling.temperature_last else ()
    return sorted(order, key=lambda stage: stage in last)
