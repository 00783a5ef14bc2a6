"""The forms in which the model writes a record, and how a record and its confidences are read from each."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import regex

from modules.contracts.constraints import Constraint
from modules.contracts.generation import TokenScore
from modules.extraction.confidence import ReplyProbabilities, text_probability
from modules.extraction.evidence import Span, find_span, find_spans
from modules.extraction.record_schema import FieldPath, RecordSchema, ValuePath, is_empty, path_of, pointer_of
from modules.extraction.retrieval import KnownValue

_SURE = 0.9
_NOWHERE = float("inf")
_SPARE_QUOTES = 3  # Extra list items, since the model may name a field twice.
_NAME_WORD = regex.compile(r"\p{Lu}?\p{Ll}{3,}")


class AnswerFormat(Protocol):
    constraint: Constraint  # The constraint used in generation, which may differ from the user's.
    has_own_limits: bool = False  # The format adds limits that only stop repetition, so reaching one gives no warning.

    def write(self, output: Any, cells: Mapping[str, str]) -> str:
        """Formats an example's output as the model should write it."""

    def write_known(self, values: Sequence[KnownValue]) -> str: ...

    def read(self, answer: Any, scores: Sequence[TokenScore], cells: Mapping[str, str]) -> tuple[Any, dict[str, float]]:
        """The output in the form of the user's schema, and each field's confidence by JSON pointer."""


class TextFormat(AnswerFormat):
    """Text under a grammar. The whole reply counts as one field."""

    def __init__(self, constraint: Constraint) -> None:
        self.constraint = constraint

    def write(self, output: Any, cells: Mapping[str, str]) -> str:
        return str(output)

    def write_known(self, values: Sequence[KnownValue]) -> str:
        return ", ".join(value.text for value in values)

    def read(self, answer: Any, scores: Sequence[TokenScore], cells: Mapping[str, str]) -> tuple[Any, dict[str, float]]:
        return answer, {"": text_probability(scores)}


class RecordFormat(AnswerFormat):
    """The record itself, as JSON."""

    def __init__(
        self, constraint: Constraint, schema: RecordSchema, quoted: Collection[FieldPath], has_examples: bool
    ) -> None:
        """Without examples a model does not know which keys to leave out, so it is asked for each quoted field."""
        self._schema, self._quoted, self._has_examples = schema, quoted, has_examples
        source = schema.for_model(quoted, asks_all=not has_examples) if quoted else constraint.source
        self.constraint = replace(constraint, source=source)

    def write(self, output: Any, cells: Mapping[str, str]) -> str:
        return _json(self._as_written(output, (), cells)[1])

    def write_known(self, values: Sequence[KnownValue]) -> str:
        return ", ".join(f"{_json(value.field)}: {_json(value.text)}" for value in values)

    def read(self, answer: Any, scores: Sequence[TokenScore], cells: Mapping[str, str]) -> tuple[Any, dict[str, float]]:
        output, probs = self._schema.completed(answer) if self._quoted else answer, ReplyProbabilities(scores)
        confidences = {}
        for steps, value in self._fields(output, ()):
            pointer = pointer_of(steps)
            is_absent = pointer not in probs.values and is_empty(value)
            confidences[pointer] = self._absence(steps, probs) if is_absent else probs.values.get(pointer, 1.0)
        if self._quoted and not self._has_examples:
            self._clear_repeated_quotes(output, (), confidences, cells)
            output = self._schema.completed(output)
        return output, confidences

    def _clear_repeated_quotes(
        self, value: Any, steps: ValuePath, confidences: dict[str, float], cells: Mapping[str, str]
    ) -> None:
        """Clears a field that repeats another's quote, as models do instead of writing null for a missing value.

        Within an object, the more confident field keeps the quote. Both keep it if the model is sure of both.
        """
        parts = list(value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ())
        for step, part in parts:
            self._clear_repeated_quotes(part, (*steps, step), confidences, cells)
        quotes = {
            pointer_of((*steps, key)): key
            for key, part in parts
            if isinstance(key, str) and isinstance(part, str) and path_of((*steps, key)) in self._quoted
        }
        taken: list[Span] = []
        for pointer in sorted(quotes, key=lambda pointer: -confidences[pointer]):
            key, span = quotes[pointer], find_span(value[quotes[pointer]], cells, taken)
            may_be_empty = self._schema.fields[path_of((*steps, key))].may_be_left_out
            if span and may_be_empty and confidences[pointer] < _SURE and any(map(span.overlaps, taken)):
                value[key], confidences[pointer] = None, 1 - confidences[pointer]
            elif span:
                taken.append(span)

    def _as_written(self, value: Any, path: FieldPath, cells: Mapping[str, str]) -> tuple[float, Any]:
        """Returns the value's first offset in the text, and the value as the model should write it.

        Empty fields are left out. The others follow the text's order, so that the model reads from left to right.
        """
        if isinstance(value, list):
            items = [self._as_written(item, (*path, None), cells) for item in value]
            return min((place for place, _ in items), default=_NOWHERE), [item for _, item in items]
        if not isinstance(value, dict):
            place, spelling = _located(value, find_span(value, cells), cells)
            return place, spelling if path in self._quoted and isinstance(value, str) else value
        members = self._schema.members(path)
        needed = [m.path[-1] for m in members if m.is_required and not (m.path in self._quoted and m.may_be_left_out)]
        parts = {
            key: self._as_written(part, (*path, key), cells)
            for key, part in self._schema.completed(value, path).items()
            if key in needed or not is_empty(part)
        }
        is_free = len(needed) < len(members)  # If all keys are required, the grammar fixes their order.
        keys = sorted(parts, key=lambda key: parts[key][0]) if is_free else list(parts)
        return min((place for place, _ in parts.values()), default=_NOWHERE), {key: parts[key][1] for key in keys}

    def _fields(self, value: Any, steps: ValuePath) -> Iterator[tuple[ValuePath, Any]]:
        """Yields each leaf in the schema's order, including the fields that the record lacks."""
        members = [str(field.path[-1]) for field in self._schema.members(path_of(steps))]
        if isinstance(value, dict) and (value or members):
            for key in dict.fromkeys([*members, *value]):
                yield from self._fields(value.get(key), (*steps, key))
        elif isinstance(value, list) and value:
            for index, item in enumerate(value):
                yield from self._fields(item, (*steps, index))
        else:
            yield steps, value

    def _absence(self, steps: ValuePath, probs: ReplyProbabilities) -> float:
        """The confidence that an omitted field is empty.

        It falls if the model nearly wrote the field's key, or was unsure whether to end the object.
        """
        if not steps:
            return 1.0
        container, key = pointer_of(steps[:-1]), _json(steps[-1])[1:].encode()
        alternatives = (
            t for t in probs.alternatives if t.is_key and t.pointer == container and key.startswith(t.start)
        )
        names = (str(field.path[-1]) for field in self._schema.members(path_of(steps[:-1])))
        num_absent = sum(pointer_of((*steps[:-1], name)) not in probs.values for name in names)
        passed_over = sum(token.probability for token in alternatives)
        return _confidence_in_empty(passed_over, probs.endings.get(container, 1.0), num_absent)


class QuoteListFormat(AnswerFormat):
    """A list of [quote, field] pairs, for a flat record whose fields are all quoted.

    In a JSON object the key comes first. A small model picks it by habit, and must then find something to fill it.
    It does far better when it picks the words first and names them afterwards.
    """

    has_own_limits = True

    def __init__(self, constraint: Constraint, schema: RecordSchema, labels: Mapping[str, str] | None = None) -> None:
        """A fine-tuned model writes short `labels` for the field names, and no spaces, since each token costs time."""
        self._schema = schema
        self._is_list = {field.name: "array" in field.types for field in schema.members(())}
        self._labels = labels or {name: name for name in self._is_list}
        self._names = {label: name for name, label in self._labels.items()}
        self._separators = (",", ":") if labels else None
        pair = [{"type": "string", "x-quote": True}, {"enum": list(self._names)}]
        items = {"type": "array", "prefixItems": pair, "items": False, "minItems": len(pair)}
        limit = {} if any(self._is_list.values()) else {"maxItems": len(self._is_list) + _SPARE_QUOTES}
        source = _json({"type": "array", "items": items, **limit})
        # Only with `indent_json` may the model omit the space after a comma.
        self.constraint = replace(constraint, source=source, indent_json=constraint.indent_json or bool(labels))

    @staticmethod
    def short_labels(schema: RecordSchema) -> dict[str, str]:
        """The first word of each field's name that no other name has, or else the whole name."""
        words = {field.name: [word.lower() for word in _NAME_WORD.findall(field.name)] for field in schema.members(())}
        counts = Counter(word for name, own in words.items() for word in {name, *own})
        return {name: next((word for word in own if counts[word] == 1), name) for name, own in words.items()}

    @staticmethod
    def fits(schema: RecordSchema, quoted: Collection[FieldPath]) -> bool:
        """Whether any choice of quotes makes a valid record."""
        members = schema.members(())
        texts = [schema.fields.get((*m.path, None), m) if m.types - {"null"} == {"array"} else m for m in members]
        return (
            len(members) > 1
            and not any(field.is_conditional for field in members)
            and all(field.is_unrestricted for field in (schema.fields[()], *members, *texts))
            and all(field.path in quoted and field.types - {"null"} == {"string"} for field in texts)
        )

    def write(self, output: Any, cells: Mapping[str, str]) -> str:
        record = output if isinstance(output, dict) else {}
        listed = ((name, record.get(name)) for name in self._is_list)
        pairs = [(each, name) for name, value in listed for each in (value if isinstance(value, list) else [value])]
        spans = zip(pairs, find_spans([value for value, _ in pairs], cells), strict=True)
        found = sorted((*_located(value, span, cells), self._labels[name]) for (value, name), span in spans if span)
        return json.dumps([[text, label] for _, text, label in found], ensure_ascii=False, separators=self._separators)

    def write_known(self, values: Sequence[KnownValue]) -> str:
        return _json([[value.text, value.field] for value in values])

    def read(self, answer: Any, scores: Sequence[TokenScore], cells: Mapping[str, str]) -> tuple[Any, dict[str, float]]:
        probs = ReplyProbabilities(scores)
        found: dict[str, dict[str, float]] = {}
        for index, (text, label) in enumerate(answer):
            probability = probs.values.get(f"/{index}/0", 1.0) * probs.values.get(f"/{index}/1", 1.0)
            found.setdefault(self._names[label], {}).setdefault(text, probability)
        # A quote may be missing if the list ended early, or if the model nearly began one and never wrote it.
        starts = [_json(text)[1:].encode() for text, _ in answer]
        others = (token for token in probs.alternatives if token.pointer.endswith("/0") and token.is_first)
        skipped = sum(r.probability for r in others if not any(r.start.strip() in start for start in starts))
        is_whole = probs.endings.get("", 1.0) * max(0.0, 1 - skipped)
        output, confidences = dict[str, Any](), {}
        for name, is_list in self._is_list.items():
            if (quotes := found.get(name)) is None:
                spelling = _json(self._labels[name])[1:].encode()
                alternatives = (t for t in probs.alternatives if t.pointer.count("/") == 2 and t.pointer.endswith("/1"))
                passed_over = sum(token.probability for token in alternatives if spelling.startswith(token.start))
                num_absent = len(self._is_list) - len(found)
                confidences[pointer_of((name,))] = _confidence_in_empty(passed_over, is_whole, num_absent)
            elif is_list:
                output[name] = list(quotes)
                confidences |= {pointer_of((name, index)): p for index, p in enumerate(quotes.values())}
            else:  # The likeliest of several quotes for a field wins, and the others lower its confidence.
                output[name] = best = max(quotes, key=quotes.__getitem__)
                confidences[pointer_of((name,))] = quotes[best] ** 2 / (sum(quotes.values()) or 1.0)
        return self._schema.completed(output), confidences


def _located(value: Any, span: Span | None, cells: Mapping[str, str]) -> tuple[float, Any]:
    """Returns the value's offset in the concatenated cells, and its spelling there."""
    if span is None:
        return _NOWHERE, value
    before = sum(len(cells[name]) for name in list(cells)[: list(cells).index(span.column)])
    return before + span.start, cells[span.column][span.start : span.end]


def _confidence_in_empty(passed_over: float, ending: float, num_absent: int) -> float:
    """The confidence in an empty field. The probability of a longer answer is split among all empty fields."""
    return max(0.0, 1 - passed_over) * (1 - (1 - ending) / max(1, num_absent))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
