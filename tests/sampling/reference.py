"""Each sampler once more, plainly: on a dict from the allowed tokens to their scores, in double precision."""

import math
from itertools import accumulate
from statistics import pstdev


def softmax(scores):
    best = max(scores.values())
    weights = {token: math.exp(score - best) for token, score in scores.items()}
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def entropy(scores):
    return -sum(p * math.log(p) for p in softmax(scores).values())


def only(scores, tokens):
    return {token: scores[token] for token in tokens}


def best_first(scores):
    return sorted(scores, key=lambda token: -scores[token])


def at_least(scores, floor):
    chances = softmax(scores)
    return only(scores, [token for token in scores if chances[token] >= min(floor, max(chances.values()))])


def first_mass(scores, ranking, mass):
    chances = softmax(scores)
    totals = accumulate(chances[token] for token in ranking)
    return only(scores, ranking[: 1 + sum(total < mass for total in totals)])


def typical(scores, mass):
    chances, expected = softmax(scores), entropy(scores)
    return first_mass(scores, sorted(scores, key=lambda token: abs(-math.log(chances[token]) - expected)), mass)


def tail_free(scores, share):
    p = [*sorted(softmax(scores).values(), reverse=True), 0, 0]
    bends = [abs(p[i] - 2 * p[i + 1] + p[i + 2]) for i in range(len(scores))]
    return only(scores, best_first(scores)[: 1 + sum(total <= share * sum(bends) for total in accumulate(bends))])


def n_sigma(scores, count):
    floor = max(scores.values()) - count * pstdev(scores.values())
    return {token: score for token, score in scores.items() if score >= floor}


def tempered(scores, temperature):
    return {token: score / temperature for token, score in scores.items()}


def scaled(scores, tokens, penalty):
    return {t: (s / penalty if s > 0 else s * penalty) if t in tokens else s for t, s in scores.items()}


def adaptive(scores, aim):
    distances = {token: abs(p - aim) / 0.3 for token, p in softmax(scores).items()}
    return {token: 5 - 10 * distance**2 / (1 + distance) for token, distance in distances.items()}


def xtc(scores, threshold):
    chances = softmax(scores)
    return only(scores, best_first(scores)[max(0, sum(p >= threshold for p in chances.values()) - 1) :])


HISTORY = [3, 5, 1, 1, 3, 5]  # The first four are the prompt. A 1 would repeat "3 5 1".
# The settings, and what they make of the scores.
REFERENCES = {
    "none": ({}, lambda s: s),
    "greedy": ({"temperature": 0}, lambda s: only(s, best_first(s)[:1])),
    "temperature": ({"temperature": 0.6}, lambda s: tempered(s, 0.6)),
    "dynamic_temperature": (
        {"dynamic_temperature": True, "dynatemp_low": 0.2, "dynatemp_high": 3, "dynatemp_exponent": 2},
        lambda s: tempered(s, 0.2 + 2.8 * (entropy(s) / math.log(len(s))) ** 2),
    ),
    "smoothing": ({"smoothing_factor": 0.2}, lambda s: {t: -0.2 * (max(s.values()) - x) ** 2 for t, x in s.items()}),
    "top_k": ({"top_k": 4}, lambda s: only(s, best_first(s)[:4])),
    "top_k, larger": ({"top_k": 7}, lambda s: only(s, best_first(s)[:7])),
    "top_p": ({"top_p": 0.8}, lambda s: first_mass(s, best_first(s), 0.8)),
    "typical_p": ({"typical_p": 0.5}, lambda s: typical(s, 0.5)),
    "tfs": ({"tfs": 0.8}, lambda s: tail_free(s, 0.8)),
    "min_p": ({"min_p": 0.2}, lambda s: at_least(s, 0.2 * max(softmax(s).values()))),
    "top_a": ({"top_a": 0.6}, lambda s: at_least(s, 0.6 * max(softmax(s).values()) ** 2)),
    "top_n_sigma": ({"top_n_sigma": 1.5}, lambda s: n_sigma(s, 1.5)),
    "epsilon": ({"epsilon_cutoff": 600}, lambda s: at_least(s, 0.06)),
    "eta": ({"eta_cutoff": 2000}, lambda s: at_least(s, min(0.2, math.sqrt(0.2) * math.exp(-entropy(s))))),
    "mirostat": ({"mirostat_mode": 2, "mirostat_tau": 2}, lambda s: at_least(s, 2**-4)),
    "adaptive_p": ({"adaptive_target": 0.25}, lambda s: adaptive(s, 0.25)),
    "xtc": ({"xtc_probability": 1, "xtc_threshold": 0.1}, lambda s: xtc(s, 0.1)),
    "logit_bias": ({"logit_bias": {4: 2, 0: 50}}, lambda s: s | {4: s[4] + 2}),
    "repetition": ({"repetition_penalty": 2}, lambda s: scaled(s, HISTORY, 2)),
    "encoder": ({"encoder_repetition_penalty": 1.5}, lambda s: scaled(s, HISTORY[:4], 1 / 1.5)),
    "presence": ({"presence_penalty": 1}, lambda s: {t: x - (t in HISTORY) for t, x in s.items()}),
    "frequency": ({"frequency_penalty": 1}, lambda s: {t: x - HISTORY.count(t) for t, x in s.items()}),
    "dry": ({"dry_multiplier": 1.5}, lambda s: s | {1: s[1] - 1.5}),
    "no_repeat_ngram": ({"no_repeat_ngram_size": 3}, lambda s: only(s, s.keys() - {1})),
    "temperature first": (
        {"temperature": 3, "top_p": 0.7},
        lambda s: first_mass(tempered(s, 3), best_first(s), 0.7),
    ),
    "temperature last": (
        {"temperature": 3, "top_p": 0.7, "temperature_last": True},
        lambda s: tempered(first_mass(s, best_first(s), 0.7), 3),
    ),
}
