"""Translates any draft, and OpenAPI's `nullable`, into draft 2020-12 with every reference numbered and local."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jsonschema_specifications import REGISTRY as META_SCHEMAS
from referencing import Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT201909, DRAFT202012

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import SourceError, did_you_mean, refuse
from modules.grammar.limits import MAX_SCHEMA_DEPTH
from modules.grammar.schema import keywords
from modules.grammar.schema.keywords import Schema, SchemaObject

REFERENCE_PREFIX = "#/$defs/"
_DRAFTS = {r"draft-0[0-4]": DRAFT4, r"draft-0[5-7]": DRAFT7, r"2019-09": DRAFT201909, r"2020-12": DRAFT202012}


@dataclass(frozen=True)
class CanonicalSchema:
    definitions: dict[str, Schema]  # The root is "0".
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def root(self) -> Schema:
        return self.definitions["0"]

    def target(self, schema: SchemaObject) -> Schema:
        return self.definitions[schema["$ref"].removeprefix(REFERENCE_PREFIX)]


def canonicalize(document: Any) -> CanonicalSchema:
    translator = _Translator(document)
    definitions = translator.translate_all()
    warnings = translator.warnings
    if definitions["0"] is True and isinstance(document, dict):
        warnings += _unknown_keywords(document)
    return CanonicalSchema(definitions, tuple(warnings))


def pointer_to(pointer: str, *steps: object) -> str:
    return pointer + "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in steps)


def _unknown_keywords(document: dict[str, Any]) -> list[Diagnostic]:
    """A schema that allows everything is most often a typo, or a wrapper around the real one."""
    unknown = [name for name in document if name not in keywords.ANNOTATIONS and not name.startswith("$")]
    if not unknown:
        return []
    name = "schema" if "schema" in unknown else unknown[0]
    known = [*keywords.ASSERTIONS, *keywords.APPLICATORS]
    advice = "Send the inner schema alone." if name == "schema" else did_you_mean(name, known, "Add a type.")
    message = f"This schema allows any JSON value, since {name} is not a keyword. {advice}"
    return [Diagnostic("warning", message, pointer=pointer_to("", name))]


class _Translator:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._pointers = dict(_pointers_by_identity(document, "", 0))
        named = str(document.get("$schema")) if isinstance(document, dict) else ""
        self._declared = next((draft for name, draft in _DRAFTS.items() if re.search(name, named)), None)
        has_old_id = isinstance(document, dict) and "id" in document and "$id" not in document
        self._draft: Specification[Any] = self._declared or (DRAFT4 if has_old_id else DRAFT202012)
        self._names: dict[int, str] = {}
        self._untranslated: list[tuple[Any, Any, str]] = []
        self.warnings: list[Diagnostic] = []

    def translate_all(self) -> dict[str, Schema]:
        self._root_resolver = META_SCHEMAS.resolver()
        if isinstance(self._document, dict):
            root = self._draft.create_resource(self._document)
            base = self._own_id(self._document) or ""
            self._root_resolver = META_SCHEMAS.with_resource(base, root).resolver(base.rstrip("#"))
        self._name(self._document, self._root_resolver, "")
        definitions = {}
        while self._untranslated:
            raw, resolver, pointer = self._untranslated.pop()
            definitions[self._names[id(raw)]] = self._translate(raw, resolver, pointer, is_target=True)
        return definitions

    def _name(self, raw: Any, resolver: Any, pointer: str) -> str:
        if id(raw) not in self._names:
            self._names[id(raw)] = str(len(self._names))
            self._untranslated.append((raw, resolver, self._pointers.get(id(raw), pointer)))
        return self._names[id(raw)]

    def _own_id(self, raw: dict[str, Any]) -> str | None:
        own_id = raw.get("id" if self._draft is DRAFT4 else "$id")
        return own_id if isinstance(own_id, str) and not own_id.startswith("#") else None

    def _translate(self, raw: Any, resolver: Any, pointer: str, is_target: bool = False) -> Schema:
        if isinstance(raw, bool):
            return raw
        if not isinstance(raw, dict):
            refuse('A schema is an object, such as {"type": "string"}.', pointer=pointer)
        if not is_target and self._own_id(raw):
            resolver = resolver.in_subresource(self._draft.create_resource(raw))
        raw = self._without_ignored(raw, pointer)
        schema = SchemaObject(pointer)
        for keyword, written, value in keywords.modernize(raw):
            inner_pointer, schema.spellings[keyword] = pointer_to(pointer, written), written
            if keyword == "$ref":
                schema[keyword] = REFERENCE_PREFIX + self._resolve(value, resolver, inner_pointer)
            elif keyword in keywords.APPLICATORS:
                schema[keyword] = self._translate_inner(keyword, value, resolver, inner_pointer)
            elif keyword in keywords.ASSERTIONS:
                schema[keyword] = keywords.read_assertion(keyword, value, inner_pointer)
        if raw.get("nullable") is True:
            return SchemaObject(pointer, anyOf=[schema, SchemaObject(pointer, type=["null"])])
        return schema or True

    def _without_ignored(self, raw: dict[str, Any], pointer: str) -> dict[str, Any]:
        if raw.get("nullable") is True and self._declared:  # OpenAPI 3.0 has no $schema.
            self._warn("nullable", 'has no effect in a schema with $schema. Add "null" to its type.', pointer)
            raw = raw | {"nullable": False}
        if "$ref" not in raw or self._declared not in (DRAFT4, DRAFT7):
            return raw
        for keyword in sorted(raw.keys() & {*keywords.ASSERTIONS, *keywords.APPLICATORS, "const"} - {"type"}):
            self._warn(keyword, "has no effect beside $ref in this draft. Put both under allOf.", pointer)
        return {"$ref": raw["$ref"]}

    def _warn(self, keyword: str, problem: str, pointer: str) -> None:
        self.warnings.append(Diagnostic("warning", f"{keyword} {problem}", pointer=pointer_to(pointer, keyword)))

    def _translate_inner(self, keyword: str, value: Any, resolver: Any, pointer: str) -> Any:
        shape = keywords.APPLICATORS[keyword]
        if shape is None:
            return self._translate(value, resolver, pointer)
        if not issubclass(type(value), shape):
            refuse(f"{keyword} takes {'a list' if shape is list else 'an object'} of schemas.", pointer=pointer)
        if not isinstance(value, dict):
            return [self._translate(item, resolver, pointer_to(pointer, index)) for index, item in enumerate(value)]
        inner = {}
        for name, item in value.items():
            inner_pointer = pointer_to(pointer, name)
            key = keywords.read_assertion("pattern", name, inner_pointer) if keyword == "patternProperties" else name
            inner[key] = self._translate(item, resolver, inner_pointer)
        return inner

    def _resolve(self, reference: Any, resolver: Any, pointer: str) -> str:
        if not isinstance(reference, str):
            refuse('$ref takes a string, such as "#/$defs/name".', pointer=pointer)
        # Many real schemas carry stray ids, and mean the document's own root by "#".
        for candidate in (resolver, self._root_resolver):
            try:
                found = candidate.lookup(reference)
            except (Unresolvable, ValueError, TypeError, AttributeError):  # The last three mean a malformed document.
                continue
            return self._name(found.contents, found.resolver, pointer)
        problem = "is another document, and none is ever fetched. Put its schema under $defs"
        if reference.startswith("#"):
            problem = "points at nothing. Check its spelling"
        raise SourceError(Diagnostic("error", f"The reference {reference} {problem}.", pointer=pointer))


def _pointers_by_identity(value: Any, pointer: str, depth: int) -> Iterator[tuple[int, str]]:
    if depth > MAX_SCHEMA_DEPTH:
        refuse(f"The schema nests deeper than the limit of {MAX_SCHEMA_DEPTH}. Move parts under $defs.")
    yield id(value), pointer
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for step, member in members:
        if isinstance(member, dict | list):
            yield from _pointers_by_identity(member, pointer_to(pointer, step), depth + 1)
