"""A calculator, dice and the date: tools that change nothing and reach nothing outside the server."""

import ast
import math
import operator
import random
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from modules.contracts.chat_tools import ChatTool, ToolError
from modules.contracts.users import Identity

_MAX_EXPRESSION_CHARACTERS = 500
_MAX_DIGITS = 1000
_MAX_BITS = int(_MAX_DIGITS / math.log10(2))
_TOO_LARGE = f"A number would be too large. Whole numbers may have {_MAX_DIGITS} digits."

Number = int | float


def basic_tools(needs_approval: bool) -> list[ChatTool]:
    expression = {"type": "string"}  # No example, which a small model would copy.
    # The model's arguments are constrained by these bounds, so the function need not check them.
    count, sides = {"type": "integer", "minimum": 1, "maximum": 100}, {"type": "integer", "minimum": 2, "maximum": 1000}
    return [
        ChatTool(
            "calculate", "Works out arithmetic.", _object_schema(expression=expression), _calculate, needs_approval
        ),
        ChatTool("roll_dice", "Rolls dice.", _object_schema(count=count, sides=sides), _roll_dice, needs_approval),
        ChatTool("get_datetime", "Tells today's date and the time.", _object_schema(), _get_datetime, needs_approval),
    ]


def _object_schema(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


async def _calculate(arguments: Mapping[str, Any], _: Identity) -> str:
    return calculate(arguments["expression"])


async def _roll_dice(arguments: Mapping[str, Any], _: Identity) -> str:
    rolls = [random.randint(1, int(arguments["sides"])) for _ in range(int(arguments["count"]))]
    return f"{' + '.join(map(str, rolls))} = {sum(rolls)}" if len(rolls) > 1 else str(rolls[0])


async def _get_datetime(*_: object) -> str:
    return datetime.now().astimezone().strftime("%A, %Y-%m-%d, %H:%M (UTC%z)")


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, float) or isinstance(exponent, float) or exponent < 0:
        return math.pow(base, exponent)
    if (abs(base).bit_length() - 1) * exponent > _MAX_BITS:
        raise ToolError(_TOO_LARGE)
    return int(base**exponent)


def _factorial(number: int) -> int:
    if number > _MAX_DIGITS:
        raise ToolError(_TOO_LARGE)
    return math.factorial(number)


def _round(number: Number, digits: int = 0) -> Number:
    return round(number, max(digits, -_MAX_DIGITS))


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FROM_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan radians degrees floor ceil gcd"
_FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(math, name) for name in _FROM_MATH.split()}
_FUNCTIONS |= {"abs": abs, "min": min, "max": max, "ln": math.log, "round": _round, "factorial": _factorial}
_CONSTANTS = {"pi": math.pi, "e": math.e}
_SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "π": "pi"})


def calculate(expression: str) -> str:
    """Evaluates a syntax tree. No code is executed, and no number may grow past a limit."""
    if len(expression) > _MAX_EXPRESSION_CHARACTERS:
        raise ToolError(f"An expression may have {_MAX_EXPRESSION_CHARACTERS} characters. Work it out in parts.")
    try:
        value = _evaluate(ast.parse(expression.translate(_SPELLINGS).strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ToolError("That is not an expression. Write one like 2 * (3 + sqrt(16)).") from error
    except OverflowError as error:
        raise ToolError(_TOO_LARGE) from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ToolError(f"That has no result: {error}.") from error
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _evaluate(node: ast.expr) -> Number:
    value: Number
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            value = number
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            known = ", ".join([*_CONSTANTS, *_FUNCTIONS])
            raise ToolError(f"{ast.unparse(node)} is not known. Use numbers, + - * / // % ^ and {known}.")
    if value.bit_length() > _MAX_BITS if isinstance(value, int) else not math.isfinite(value):
        raise ToolError(_TOO_LARGE)
    return value
