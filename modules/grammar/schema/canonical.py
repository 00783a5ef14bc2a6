"""Translates any draft, and OpenAPI's `nullable`, into draft 2020-12 with every reference numbered and local."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urldefrag

from jsonschema_specifications import REGISTRY as META_SCHEMAS
from referencing import Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT201909, DRAFT202012

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import SourceError, pointer_to, refuse
from modules.grammar.limits import MAX_DYNAMIC_SCOPES, MAX_SCHEMA_DEPTH
from modules.grammar.schema import keywords, typos
from modules.grammar.schema.keywords import Schema, SchemaObject

REFERENCE_PREFIX = "#/$defs/"
_DRAFTS = {r"draft-0[0-4]": DRAFT4, r"draft-0[5-7]": DRAFT7, r"2019-09": DRAFT201909, r"2020-12": DRAFT202012}

_RECURSIVE_ANCHOR = ""  # Draft 2019-09 has one dynamic anchor, which has no name and is at the root of its resource.
_LOOKUP_ERRORS = (Unresolvable, ValueError, TypeError, AttributeError)  # The last three mean a malformed document.


@dataclass(frozen=True)
class Scope:
    """A schema's resolution context: its resource's resolver, and the dynamic anchors on the path to it."""

    resolver: Any
    # For each anchor name, the outermost schema that has it, and that schema's resolver.
    anchors: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def key(self) -> frozenset[tuple[str, int]]:
        """A schema means the same in scopes with equal keys."""
        return frozenset((name, id(schema)) for name, (schema, _) in self.anchors.items())


class ReferenceResolver:
    """Resolves a schema's references, including those whose target depends on the path that led to them."""

    def __init__(self, document: Any, draft: Specification[Any]) -> None:
        self._draft = draft
        self._anchors_by_resource: dict[int, dict[str, Any]] = {}
        resolver = META_SCHEMAS.resolver()
        if isinstance(document, dict):
            base = self._own_id(document) or ""
            resolver = META_SCHEMAS.with_resource(base, draft.create_resource(document)).resolver(base.rstrip("#"))
        self.root = self._entered(Scope(resolver), resolver, document)

    def inside(self, scope: Scope, raw: dict[str, Any]) -> Scope:
        """The scope of a schema that is written inside another."""
        if not self._own_id(raw):
            return scope
        return self._entered(scope, scope.resolver.in_subresource(self._draft.create_resource(raw)), raw)

    def resolve(self, keyword: str, reference: Any, scope: Scope, pointer: str) -> tuple[Any, Scope]:
        """The schema that a $ref, a $dynamicRef or a $recursiveRef leads to, and its scope."""
        if not isinstance(reference, str):
            refuse(f'{keyword} takes a string, such as "#/$defs/name".', pointer=pointer)
        # Fall back to the root, since many real schemas have stray ids and mean the whole document by "#".
        for resolver in (scope.resolver, self.root.resolver):
            try:
                return self._look_up(keyword, reference, resolver, scope)
            except _LOOKUP_ERRORS:
                continue
        problem = "is another document, and none is ever fetched. Put its schema under $defs"
        if reference.startswith("#"):
            problem = "points at nothing. Check its spelling, and that its path begins at the top of the schema"
        raise SourceError(Diagnostic("error", f"The reference {reference} {problem}.", pointer=pointer))

    def _look_up(self, keyword: str, reference: str, resolver: Any, scope: Scope) -> tuple[Any, Scope]:
        address, name = urldefrag(reference)
        if not name.startswith("/"):
            resource = resolver.lookup(address or "#")
            if name in (anchors := self._anchors_of(resource.contents)):
                schema, resolver = anchors[name], resource.resolver
                if keyword == ("$recursiveRef" if name == _RECURSIVE_ANCHOR else "$dynamicRef"):
                    schema, resolver = scope.anchors.get(name, (schema, resolver))
                return schema, self._entered(scope, resolver, resolver.lookup("#").contents)
        found = resolver.lookup(reference)
        try:
            resource = found.resolver.lookup("#").contents
        except _LOOKUP_ERRORS:  # A stray id that names no resource.
            resource = None
        return found.contents, self._entered(scope, found.resolver, resource)

    def _entered(self, scope: Scope, resolver: Any, resource: Any) -> Scope:
        own = {name: (schema, resolver) for name, schema in self._anchors_of(resource).items()}
        return Scope(resolver, {**own, **scope.anchors})

    def _anchors_of(self, resource: Any) -> dict[str, Any]:
        if not isinstance(resource, dict):
            return {}
        if id(resource) not in self._anchors_by_resource:
            recursive = {_RECURSIVE_ANCHOR: resource} if resource.get("$recursiveAnchor") is True else {}
            self._anchors_by_resource[id(resource)] = recursive | dict(self._dynamic_anchors(resource))
        return self._anchors_by_resource[id(resource)]

    def _dynamic_anchors(self, value: dict[str, Any] | list[Any]) -> Iterator[tuple[str, Any]]:
        """The resource's dynamic anchors, without those of nested resources."""
        if isinstance(value, dict) and isinstance(name := value.get("$dynamicAnchor"), str) and name:
            yield name, value
        for member in value.values() if isinstance(value, dict) else value:
            if isinstance(member, list) or (isinstance(member, dict) and not self._own_id(member)):
                yield from self._dynamic_anchors(member)

    def _own_id(self, raw: dict[str, Any]) -> str | None:
        own_id = raw.get("id" if self._draft is DRAFT4 else "$id")
        return own_id if isinstance(own_id, str) and not own_id.startswith("#") else None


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
        """The name of a schema's definition. It has one per dynamic scope, since its references may differ in each."""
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
