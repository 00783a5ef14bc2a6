"""The server's side of a field table: reads the rows that the browser holds, and builds a constraint from them."""

from pydantic import TypeAdapter, ValidationError

from modules.api.errors import invalid_body
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.grammar.field_table import FieldRows, build_schema
from modules.grammar.service import GrammarService


def read_table(sent: object) -> FieldRows:
    """`sent` is the table as JSON text, or as already parsed JSON."""
    reader = TypeAdapter(FieldRows)
    try:
        return reader.validate_json(sent) if isinstance(sent, str) else reader.validate_python(sent)
    except ValidationError as error:
        raise invalid_body(error) from error


async def table_constraint(table: FieldRows, grammars: GrammarService, user: str) -> Constraint:
    """Raises for the table's first mistake."""
    source, mistakes = await grammars.run(build_schema, table, user=user)
    if mistakes:
        row, message = mistakes[0]
        place = f"Row {row} of the field table" if row else "The field table"
        raise GramaryeError(ErrorCode.GRAMMAR_INVALID, f"{place} has a mistake. {message}")
    await grammars.compile(constraint := Constraint(ConstraintKind.JSON_SCHEMA, source), user=user)
    return constraint
