"""Translates any draft, and OpenAPI's `nullable`, into draft 2020-12 with every reference numbered and local."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from referencing import Specification
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT201909, DRAFT202012

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import pointer_to, refuse
from modules.grammar.limits import MAX_DYNAMIC_SCOPES, MAX_SCHEMA_DEPTH
from modules.grammar.schema import keywords, typos
from modules.grammar.schema.keywords import Schema, SchemaObject
from modules.grammar.schema.references import ReferenceResolver, Scope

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
    canonical = CanonicalSchema(translator.translate_all())
    warnings = translator.warnings + typos.undeclared_required(translator.objects, canonical.target)
    if canonical.root is True and isinstance(document, dict) and not warnings:
        warnings += typos.why_anything_is_allowed(document)
    return replace(canonical, warnings=tuple(dict.fromkeys(warnings)))


class _Translator:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._pointers = dict(_pointers_by_identity(document, "", 0))
        named = str(document.get("$schema")) if isinstance(document, dict) else ""
        self._declared = next((draft for name, draft in _DRAFTS.items() if re.search(name, named)), None)
        has_old_id = isinstance(document, dict) and "id" in document and "$id" not in document
        draft: Specification[Any] = self._declared or (DRAFT4 if has_old_id else DRAFT202012)
        self._references = ReferenceResolver(document, draft)
        self._names: dict[tuple[int, object], str] = {}
        self._scopes: set[object] = set()
        self._untranslated: list[tuple[str, Any, Scope, str]] = []
        self.objects: list[SchemaObject] = []
        self.warnings: list[Diagnostic] = []

    def translate_all(self) -> dict[str, Schema]:
        self._name(self._document, self._references.root, "")
        definitions = {}
        while self._untranslated:
            name, raw, scope, pointer = self._untranslated.pop()
            definitions[name] = self._translate(raw, scope, pointer, is_target=True)
        return definitions

    def _name(self, raw: Any, scope: Scope, pointer: str) -> str:
        """A schema has a definition for each dynamic scope that reaches it, since its references may differ there."""
        key = (id(raw), scope.key)
        if key not in self._names:
            self._scopes.add(scope.key)
            if len(self._scopes) > MAX_DYNAMIC_SCOPES:
                message = f"$dynamicRef can be read in more than the limit of {MAX_DYNAMIC_SCOPES} ways. Use $ref."
                refuse(message, pointer=pointer)
            self._names[key] = str(len(self._names))
            self._untranslated.append((self._names[key], raw, scope, self._pointers.get(id(raw), pointer)))
        return self._names[key]

    def _translate(self, raw: Any, scope: Scope, pointer: str, is_target: bool = False) -> Schema:
        if isinstance(raw, bool):
            return raw
        if not isinstance(raw, dict):
            refuse('A schema is an object, such as {"type": "string"}.', pointer=pointer)
        if not is_target:
            scope = self._references.inside(scope, raw)
        self.warnings += typos.misspelled_keywords(raw, pointer)
        raw = self._without_ignored(raw, pointer)
        schema = SchemaObject(pointer)
        further: list[Schema] = []  # A schema may have a reference of each kind.
        for keyword, written, value in keywords.modernize(raw):
            inner_pointer, schema.spellings[keyword] = pointer_to(pointer, written), written
            if keyword == "$ref":
                target = self._references.resolve(written, value, scope, inner_pointer)
                further += [SchemaObject(pointer, **{keyword: schema[keyword]})] if keyword in schema else []
                schema[keyword] = REFERENCE_PREFIX + self._name(*target, inner_pointer)
            elif keyword in keywords.APPLICATORS:
                schema[keyword] = self._translate_inner(keyword, value, scope, inner_pointer)
            elif keyword in keywords.ASSERTIONS:
                schema[keyword] = keywords.read_assertion(keyword, value, inner_pointer)
        if further:
            schema["allOf"] = further + schema.get("allOf", [])
        self.objects.append(schema)
        if raw.get("nullable") is True:
            schema = SchemaObject(pointer, anyOf=[schema, SchemaObject(pointer, type=["null"])])
            self.objects.append(schema)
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

    def _translate_inner(self, keyword: str, value: Any, scope: Scope, pointer: str) -> Any:
        shape = keywords.APPLICATORS[keyword]
        if shape is None:
            return self._translate(value, scope, pointer)
        if not issubclass(type(value), shape):
            refuse(f"{keyword} takes {'a list' if shape is list else 'an object'} of schemas.", pointer=pointer)
        if not isinstance(value, dict):
            return [self._translate(item, scope, pointer_to(pointer, index)) for index, item in enumerate(value)]
        inner = {}
        for name, item in value.items():
            inner_pointer = pointer_to(pointer, name)
            key = keywords.read_assertion("pattern", name, inner_pointer) if keyword == "patternProperties" else name
            inner[key] = self._translate(item, scope, inner_pointer)
        return inner


def _pointers_by_identity(value: Any, pointer: str, depth: int) -> Iterator[tuple[int, str]]:
    if depth > MAX_SCHEMA_DEPTH:
        refuse(f"The schema nests deeper than the limit of {MAX_SCHEMA_DEPTH}. Move parts under $defs.")
    yield id(value), pointer
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for step, member in members:
        if isinstance(member, dict | list):
            yield from _pointers_by_identity(member, pointer_to(pointer, step), depth + 1)
