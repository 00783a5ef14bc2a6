"""The compiler's way into this package, which is imported only once a schema comes."""

from functools import lru_cache

from modules.contracts.constraints import CompiledConstraint, Constraint
from modules.grammar.form import Node
from modules.grammar.readers.json_text import read_json
from modules.grammar.schema.canonical import canonicalize
from modules.grammar.schema.outline import outline
from modules.grammar.schema.program import program_for
from modules.grammar.schema.rewrite import rewrite
from modules.grammar.schema.validation import Validator


def compile_schema(constraint: Constraint) -> tuple[Node, CompiledConstraint]:
    """Also its outline as a grammar."""
    schema = rewrite(canonicalize(read_json(constraint.source)))
    root = outline(schema, constraint.indent_json)
    return root, CompiledConstraint(program_for(schema.as_document(), constraint.indent_json), schema.warnings)


@lru_cache(maxsize=8)
def validator_for(source: str) -> Validator:
    return Validator(canonicalize(read_json(source)))
