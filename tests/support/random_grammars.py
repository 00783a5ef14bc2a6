"""Random grammars, and a recogniser that shares nothing with ours: it lists every short sentence and prefix."""

import json

ALPHABET = "abéè"  # The last two share their first byte.
MAX_BYTES = 6


def random_rules(rng):
    names = ["root", "x", "y"][: rng.randint(1, 3)]

    def expression(depth):
        kind = rng.choice(["text", "class", "rule"] + ["concat", "concat", "choice", "choice", "repeat"] * (depth > 0))
        if kind == "text":
            return kind, "".join(rng.choices(ALPHABET, [4, 3, 1, 1], k=rng.choice([0, 1, 1, 1, 2, 2, 3])))
        if kind == "class":
            return kind, "".join(rng.sample(ALPHABET, rng.randint(1, 3)))
        if kind == "rule":
            return kind, rng.choice(names)
        if kind == "repeat":
            counts = rng.choice([(0, None), (1, None), (0, 1), (0, 1), (2, 2), (1, 3), (2, None), (0, 0), (0, 12)])
            return kind, expression(depth - 1), *counts
        return kind, [expression(depth - 1) for _ in range(rng.randint(2, 3))]

    return {name: ("choice", [expression(3), expression(1)]) for name in names}


def write_gbnf(rules):
    def write(node):
        match node:
            case "text", text:
                return json.dumps(text, ensure_ascii=False)
            case "class", characters:
                return f"[{characters}]"
            case "repeat", item, low, high:
                return f"{write(item)}{{{low},{'' if high is None else high}}}"
            case "rule", name:
                return name
        return "(" + (" | " if node[0] == "choice" else " ").join(map(write, node[1])) + ")"

    return "\n".join(f"{name} ::= {write(body)}" for name, body in rules.items())


def then(first, second):
    by_length = [[tail for tail in second if len(tail) <= room] for room in range(MAX_BYTES + 1)]
    return {head + tail for head in first for tail in by_length[MAX_BYTES - len(head)]}


def in_sequence(parts, num_needed):
    current, prefixes = {b""}, {b""}
    sentences = set() if num_needed else {b""}
    for count, (part_sentences, part_prefixes) in enumerate(parts, 1):
        prefixes |= then(current, part_prefixes)
        current = then(current, part_sentences)
        sentences |= current if count >= num_needed else set()
    return sentences, prefixes


def short_language(rules):
    """The root's sentences and prefixes, as bytes. Every rule that it reaches must be able to finish."""
    known = {name: (set(), {b""}) for name in rules}

    def evaluate(node):
        match node:
            case "text", text:
                data = text.encode()
                return {data}, {data[:end] for end in range(len(data) + 1)}
            case "class", characters:
                return evaluate(("choice", [("text", character) for character in characters]))
            case "rule", name:
                return known[name]
            case "choice", items:
                return tuple(set().union(*sets) for sets in zip(*map(evaluate, items), strict=True))
            case "concat", items:
                return in_sequence(map(evaluate, items), len(items))
        _, item, low, high = node
        return in_sequence([evaluate(item)] * (MAX_BYTES + 2 if high is None else high), low)

    while (latest := {name: evaluate(body) for name, body in rules.items()}) != known:
        known = latest
    return known["root"]
