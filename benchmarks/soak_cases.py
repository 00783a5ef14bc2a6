"""The soak test's requests, each with what may come of it."""

from dataclasses import dataclass, field
from random import Random

from benchmarks.soak_constraints import KINDS, WORDS, Json, broken_constraint, random_object
from benchmarks.soak_oracles import Oracle

CONTEXT_TOKENS = 4096
_NUM_FAVOURITES = 3  # Of each kind. They come again and again, so that caches hit and drafts learn.
_NUM_DOCUMENTS = 4
_NUM_TOKEN_IDS = 300  # Every model has as many.
_TINY = 1e-30
_EXTREMES: dict[str, list[object]] = {
    "temperature": [0, _TINY, 1e-4, 5, 1000],
    "top_k": [-1, 1, 2, 10**9],
    **{name: [0, _TINY, 0.5, 1] for name in ("top_p", "min_p", "typical_p", "tfs", "top_a", "adaptive_target")},
    **{name: [0, 0.5, 1] for name in ("xtc_probability", "xtc_threshold", "adaptive_decay")},
    **{name: [_TINY, 3, 10_000] for name in ("epsilon_cutoff", "eta_cutoff")},
    **{name: [0, _TINY, 1000] for name in ("top_n_sigma", "dynatemp_low", "dynatemp_high")},
    **{name: [0, _TINY, 100] for name in ("dynatemp_exponent", "smoothing_factor", "smoothing_curve", "mirostat_tau")},
    **{name: [0.001, 1.2, 1000] for name in ("repetition_penalty", "encoder_repetition_penalty")},
    **{name: [-100, 100] for name in ("presence_penalty", "frequency_penalty")},
    **{name: [0, 1, 100] for name in ("dry_multiplier", "dry_base", "no_repeat_ngram_size")},
    **{name: [True] for name in ("dynamic_temperature", "temperature_last", "ignore_eos")},
    "mirostat_mode": [2],
    "mirostat_eta": [0, 10],
    "min_tokens": [5, 10**6],
    "do_sample": [False],
}
_BAD_FIELDS: list[tuple[Json, str]] = [
    ({"temperature": -1}, "invalid_parameter"),
    ({"top_p": "much"}, "invalid_parameter"),
    ({"n": 0}, "invalid_parameter"),
    ({"logit_bias": {"999999": 1}}, "invalid_parameter"),
    ({"regex": "a", "choice": ["b"]}, "invalid_parameter"),
    ({"banned_strings": ["a"]}, "unsupported"),
    ({"max_tokens": CONTEXT_TOKENS}, "context_length_exceeded"),
]


@dataclass
class Case:
    kind: str
    body: Json
    oracle: Oracle | None = None
    tools: dict[str, Oracle] = field(default_factory=dict)  # Those that may be called.
    must_fail_with: str | None = None
    may_fail_with: set[str] = field(default_factory=set)

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"

    @property
    def must_call(self) -> bool:
        return bool(self.body.get("tool_choice", "auto") != "auto")


def draw_case(rng: Random) -> Case:
    kind = rng.choice([*KINDS, "JSON Schema", "JSON Schema", "free text", "tools", "tools", "broken", "bad field"])
    is_chat = kind == "tools" or rng.random() < 0.5
    text = draw_prompt(rng)
    case = Case(kind, {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text})
    longest = 40 if kind == "recursive GBNF" else 200  # Its oracle takes cubic time.
    case.body |= {"max_tokens": rng.choice([1, 5, 20, 40, 40, longest]), "stream": rng.random() < 0.5}
    case.body |= {"stream_options": {"include_usage": True}}
    if kind == "bad field":
        fields, case.must_fail_with = rng.choice(_BAD_FIELDS)
        case.body |= fields
        return case
    if kind == "broken":
        case.body |= broken_constraint(rng)
        case.must_fail_with = "grammar_invalid"
    elif kind == "tools":
        _add_tools(case, _perhaps_favourite(rng))
    elif kind in KINDS:
        _add_constraint(case, kind, _perhaps_favourite(rng))
    _add_sampling(case, rng)
    _add_features(case, rng)
    return case


def draw_prompt(rng: Random) -> str:
    """Half begin with one of a few documents, or with a part of it, so that prefixes are shared."""
    document = _words(Random(rng.randrange(_NUM_DOCUMENTS)), 200)
    return document[: rng.choice([0, 0, 0, 30, 300, len(document)])] + _words(rng, rng.randint(1, 8))


def _words(rng: Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def _perhaps_favourite(rng: Random) -> Random:
    return Random(rng.randrange(_NUM_FAVOURITES)) if rng.random() < 0.4 else rng


def _add_constraint(case: Case, kind: str, rng: Random) -> None:
    fields, case.oracle, may_fail_late = KINDS[kind](rng)
    case.body |= fields
    if may_fail_late:
        case.may_fail_with.add("constraint_violated")


def _add_tools(case: Case, rng: Random) -> None:
    tools = {name: random_object(rng, 1) for name in rng.sample(["find", "find_all", "add"], rng.randint(1, 2))}
    case.tools = {name: arguments.oracle for name, arguments in tools.items()}
    functions = [{"name": name, "parameters": arguments.schema} for name, arguments in tools.items()]
    case.body["tools"] = [{"type": "function", "function": function} for function in functions]
    case.body["max_tokens"] = rng.choice([20, 100, 200])
    if (way := rng.random()) < 0.3:
        name = rng.choice(list(tools))
        case.body["tool_choice"], case.tools = {"function": {"name": name}}, {name: case.tools[name]}
    elif way < 0.7:
        case.body |= {"tool_choice": "required", "parallel_tool_calls": rng.random() < 0.5}
    elif way < 0.9:  # Beside a constraint, even a random model often takes the way of the call.
        _add_constraint(case, "choice", rng)


def _add_sampling(case: Case, rng: Random) -> None:
    names = rng.sample(list(_EXTREMES), rng.choice([0, 0, 1, 3, 10, len(_EXTREMES)]))
    case.body |= {"temperature": rng.choice([0, 0.7, 1])} | {name: rng.choice(_EXTREMES[name]) for name in names}
    if rng.random() < 0.1:
        case.body["logit_bias"] = {rng.randrange(_NUM_TOKEN_IDS): rng.choice([-99, 100]) for _ in range(5)}
    if rng.random() < 0.1:
        case.body["banned_tokens"] = rng.sample(range(_NUM_TOKEN_IDS), rng.choice([3, 100]))
        case.may_fail_with.add("grammar_dead_end")


def _add_features(case: Case, rng: Random) -> None:
    num_top = rng.choice([0, 5, 100])
    is_chat = "messages" in case.body
    thinking = {"instruction_template_str": "{{ messages[-1].content }}<think>"}
    features: list[tuple[float, Json]] = [
        (0.15, {"n": rng.choice([2, 3, 12])}),
        (0.15, {"logprobs": True, "top_logprobs": num_top} if is_chat else {"logprobs": num_top}),
        (0.2, {"stop": rng.sample([*WORDS, "a", "e", " ", "é", "}", '"'], rng.randint(1, 4))}),
        (0.1, {"guidance_scale": rng.choice([-100, 0, 1.5, 100]), "negative_prompt": rng.choice(["", "No", "a" * 99])}),
        (0.3, {"finish_in_budget": True}),
        (0.15, {"finish_in_budget": "fill"}),
        (0.5, {"seed": rng.getrandbits(64), "drafts": rng.random() < 0.8}),
        (0.1, {"forced_tokens": False}),
        (0.1, (thinking if is_chat else {"prompt": "Think.<think>"}) | {"reasoning_budget": rng.choice([-1, 0, 6])}),
    ]
    for chance, fields in features:
        if rng.random() < chance:
            case.body |= fields
