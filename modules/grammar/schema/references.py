"""Resolves a schema's references, including those whose target depends on the path that led to them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urldefrag

from jsonschema_specifications import REGISTRY as META_SCHEMAS
from referencing import Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4

from modules.contracts.constraints import Diagnostic
from modules.grammar.diagnostics import SourceError, refuse

_RECURSIVE_ANCHOR = ""  # Draft 2019-09 has one dynamic anchor, which has no name and is at the root of its resource.
_LOOKUP_ERRORS = (Unresolvable, ValueError, TypeError, AttributeError)  # The last three mean a malformed document.


@dataclass(frozen=True)
class Scope:
    """Where a schema is read: the resolver of its resource, and the dynamic anchors of the resources on the way."""

    resolver: Any
    anchors: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # The outermost schema, and its resolver.

    @property
    def key(self) -> frozenset[tuple[str, int]]:
        """A schema means the same in scopes with equal keys."""
        return frozenset((name, id(schema)) for name, (schema, _) in self.anchors.items())


class ReferenceResolver:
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
        # Many real schemas carry stray ids, and mean the document's own root by "#".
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
        """Leaves out the resources inside, which have anchors of their own."""
        if isinstance(value, dict) and isinstance(name := value.get("$dynamicAnchor"), str) and name:
            yield name, value
        for member in value.values() if isinstance(value, dict) else value:
            if isinstance(member, list) or (isinstance(member, dict) and not self._own_id(member)):
                yield from self._dynamic_anchors(member)

    def _own_id(self, raw: dict[str, Any]) -> str | None:
        own_id = raw.get("id" if self._draft is DRAFT4 else "$id")
        return own_id if isinstance(own_id, str) and not own_id.startswith("#") else None
