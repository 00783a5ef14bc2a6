from datetime import date

import pytest

from extensions.chat_tools.basics import basic_tools, calculate
from modules.contracts.chat_tools import ToolError
from modules.contracts.users import OWNER, Identity


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("2 * (3 + sqrt(16))", "14"),
        (" 1 + 2^10 × 2", "2049"),
        ("0.1 + 0.2", "0.3"),
        ("2^-1", "0.5"),
        ("-7 // 2 % 3", "2"),
        ("factorial(20)", "2432902008176640000"),
        ("round(pi, 2)", "3.14"),
        ("round(5, -10^100)", "0"),
        ("1^(10^900)", "1"),
    ],
)
def test_arithmetic(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    ("expression", "problem"),
    [
        ("9^9^9", "too large"),
        ("10^900 * 10^900", "too large"),
        ("factorial(10^9)", "too large"),
        ("1e308 * 10", "too large"),
        ("exp(1000)", "too large"),
        ("1 / 0", "division by zero"),
        ("(-8)^0.5", "no result"),
        ("sqrt()", "no result"),
        ("1 << 9", "not known"),
        ("'a' * 9", "not known"),
        ("print(1)", "not known"),
        ("pi.real", "not known"),
        ("1, 000", "not"),
        ("", "not an expression"),
        ("(" * 250 + ")" * 250, "not an expression"),
        ("1+" * 300 + "1", "500 characters"),
    ],
)
def test_what_the_calculator_refuses(expression, problem):
    with pytest.raises(ToolError, match=problem):
        calculate(expression)


@pytest.mark.anyio
async def test_dice_and_date():
    tools = {tool.name: tool.run for tool in basic_tools(needs_approval=False)}
    rolls, total = (await tools["roll_dice"]({"count": 100, "sides": 2}, Identity(OWNER))).split(" = ")
    rolls = list(map(int, rolls.split(" + ")))
    assert (len(rolls), set(rolls), sum(rolls)) == (100, {1, 2}, int(total))
    before, told = date.today(), await tools["get_datetime"]({}, Identity(OWNER))
    assert str(before) in told or str(date.today()) in told
