"""Compiles the schema after `%json` in a Lark grammar.

Only the token masks see such a value, since neither the final validation nor the uniqueness scanner can locate it in
the reply. So a keyword that needs either of them is refused.
"""

from dataclasses import replace

from modules.contracts.constraints import CompiledConstraint, Constraint, Diagnostic
from modules.grammar.diagnostics import SourceError, pointer_to, refuse
from modules.grammar.ir import Node
from modules.grammar.readers.json_text import with_positions
from modules.grammar.schema.branches import CHECKED_AFTERWARDS
from modules.grammar.schema.compiler import compile_plain, plain_schema
from modules.grammar.schema.containers import has_fixed_order, has_key_bits, is_open, member_limits
from modules.grammar.schema.rewrite import PlainSchema

_ADVICE = "cannot be enforced inside %json. Take it out, or give the schema as a constraint of its own."


def compile_embedded(constraint: Constraint, unquotable: frozenset[str], start: str) -> tuple[Node, CompiledConstraint]:
    """As `compile_schema`. Diagnostics have a line and a column in place of a pointer."""

    def placed(diagnostic: Diagnostic) -> Diagnostic:
        if diagnostic.position:
            return diagnostic
        (found,) = with_positions(constraint, [replace(diagnostic, pointer=diagnostic.pointer or "")])
        return replace(found, pointer=None)

    try:
        schema = plain_schema(constraint, unquotable)
        _require_masks_suffice(schema)
    except SourceError as error:
        raise SourceError(placed(error.diagnostic)) from None
    outline, compiled = compile_plain(schema, constraint.spacing, start, is_scanned=False)
    warnings = list(compiled.warnings)
    if any(
        plain.get("type") == "object" and is_open(plain) for union in schema.definitions.values() for plain in union
    ):
        warnings.append(Diagnostic("warning", "Inside %json, a key that the schema does not name can come twice."))
    return outline, replace(compiled, warnings=tuple(map(placed, warnings)))


def _require_masks_suffice(schema: PlainSchema) -> None:
    for warning in schema.warnings:
        if warning.message.endswith(CHECKED_AFTERWARDS):
            refuse(warning.message.removesuffix(CHECKED_AFTERWARDS) + _ADVICE, pointer=warning.pointer)
    for plain in (plain for union in schema.definitions.values() for plain in union):
        if owners := plain.get("uniqueItems"):
            refuse(f"uniqueItems {_ADVICE}", pointer=pointer_to(owners[0].pointer, "uniqueItems"))
        is_counted = plain.get("type") == "object" and not (has_fixed_order(plain) or has_key_bits(plain))
        if is_counted and (len(plain["required"]) > 1 or member_limits(plain)[0]):  # A repeated key would count twice.
            limits = [keyword for keyword in ("minProperties", "maxProperties") if keyword in plain]
            refuse(f"{limits[0] if limits else 'required, in an object of so many properties,'} {_ADVICE}")
