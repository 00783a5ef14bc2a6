"""Examples, from the file to the turns of a row's prompt."""

import json
from contextlib import aclosing

import pytest

from modules.contracts.errors import GramaryeError
from modules.contracts.generation import ReplySettings
from modules.extraction.examples import check_examples, open_examples, read_examples
from modules.extraction.export import export
from modules.extraction.prompts import PromptBuilder
from modules.extraction.recipe import Example, PromptTemplate, Recipe, default_prompt
from modules.grammar.service import GrammarService
from tests.support.grammars import constraint_of

TEXT, NULLABLE = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
TRIP = {"type": "object", "properties": {"city": NULLABLE, "day": TEXT}}
ORDER = {
    "type": "object",
    "properties": {
        "product": TEXT,
        "count": {"type": "integer"},
        "gift": {"type": "boolean"},
        "to": {"$ref": "#/$defs/Place"},
        "from": {"$ref": "#/$defs/Place"},
        "tags": {"type": "array", "items": TEXT},
    },
    "required": ["product"],
    "$defs": {"Place": {"type": "object", "properties": {"zip": TEXT}}},
}
TEMPLATE = PromptTemplate("{text}", ["id", "text"])


def read(tmp_path, schema, content, name="examples.csv"):
    (path := tmp_path / name).write_text(content)
    return read_examples(open_examples(path, constraint_of(schema)), constraint_of(schema), TEMPLATE)


def builder(schema, pairs, context=8192, **more):
    examples = tuple(Example({"text": text}, output) for text, output in pairs)
    return PromptBuilder(
        Recipe("m", "{text}", constraint_of(schema), ReplySettings(), examples=examples, **more), TEMPLATE, context
    )


def turns(prompts, text):
    return [message["content"] for message in prompts.chat({"text": text}).messages if message["role"] != "system"]


def test_cells_take_their_fields_types(tmp_path):
    content = 'Text,Product,count,gift,to.zip,tags\na,007,2.0,Yes,0150,"[""x""]"\nb,,,,,y\n'
    assert [example.output for example in read(tmp_path, ORDER, content)] == [
        {"product": "007", "count": 2, "gift": True, "to": {"zip": "0150"}, "tags": ["x"]},
        {"product": "", "tags": ["y"]},
    ]


def test_an_earlier_result_gives_its_good_rows(tmp_path):
    records = [
        {"input": {"text": "a"}, "output": None, "error": {"code": "incomplete"}},
        {"input": {"text": "b"}, "output": {"city": "b"}, "error": None, "fields": {}},
    ]
    (example,) = read(tmp_path, TRIP, "\n".join(map(json.dumps, records)), "result.jsonl")
    assert example[:2] == ({"text": "b"}, {"city": "b"})


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl"])
@pytest.mark.parametrize("other_column", ["id", "error", "product"])
def test_a_result_is_read_as_it_was_written(tmp_path, suffix, other_column):
    more = {"error": TEXT, "grade": {"enum": ["1", 2]}}
    constraint = constraint_of(ORDER | {"properties": ORDER["properties"] | more, "required": ["product", "to"]})
    output = {"product": "=1+1", "count": 0, "gift": False, "to": {}, "tags": [], "error": "E4", "grade": "1"}
    cells, doubt = {other_column: "7", "text": "-a"}, {"/count": {"confidence": 0.1, "span": None}}
    records = [
        {"input": cells, "output": None, "error": {"code": "incomplete", "message": "Cut off."}},
        {"input": cells, "output": output, "error": None, "fields": doubt},
    ]
    export(lambda: records, path := tmp_path / f"result.{suffix}", len(records))
    (example,) = read_examples(open_examples(path, constraint), constraint, PromptTemplate("{text}", list(cells)))
    assert (example.values["text"], example.output) == ("-a", output)


@pytest.mark.parametrize(("schema", "output"), [(TEXT, ""), (NULLABLE, None), ({"type": "array", "items": TEXT}, [])])
def test_an_empty_cell_is_an_empty_answer_of_any_type(tmp_path, schema, output):
    assert read(tmp_path, schema, "text,output\na,\n")[0].output == output


def test_a_list_of_quotes_is_shown_for_any_valid_example():
    pairs = [("Nothing", None), ("To Ghent", {"city": "Ghent", "day": "Monday", "more": {"a": 1}})]
    shown = turns(builder({"anyOf": [TRIP, {"type": "null"}]}, pairs, quote=True), "Hello")
    assert shown[1::2] == ["[]", '[["Ghent", "city"]]']


def test_an_answer_with_separate_accents_still_counts_as_a_quote(tmp_path):
    (example,) = read(tmp_path, TRIP, "text,city\nTo Zu\u0308rich,Zu\u0308rich\n")
    assert ("city",) in builder(TRIP, [(example.values["text"], example.output)]).quoted


def test_a_misnamed_column_is_not_taken_for_an_empty_field(tmp_path):
    with pytest.raises(GramaryeError, match=r"no column for 'city'.*'town'"):
        read(tmp_path, TRIP, "text,town,day\na,b,c\n")


@pytest.mark.anyio
@pytest.mark.parametrize(("schema", "content", "words"), [
    (ORDER, "text,product,count\na,x,1\nb,y,many\n", "line 3: count must be a whole number"),
    (ORDER, "text;product;count\na;x;2.000\n", "line 2: count must be a whole number"),
    ('root ::= "yes" | "no"', "text,output\na,yes\nb,nope\n", "line 3: output does not fit the grammar: .* after 2"),
])  # fmt: skip
async def test_an_answer_that_breaks_the_constraint_is_named(tmp_path, schema, content, words):
    async with aclosing(GrammarService()) as grammars:
        with pytest.raises(GramaryeError, match=words):
            await check_examples(read(tmp_path, schema, content), constraint_of(schema), grammars, "owner")


@pytest.mark.parametrize(
    ("columns", "example_columns", "expected"),
    [
        (["a"], [], "{a}"),
        (["Order ID", "note"], [], "{note}"),
        (["a", "Text"], [], "{Text}"),
        (["a", "b"], ["B"], "{b}"),
    ],
)
def test_the_text_column_is_the_default_prompt(columns, example_columns, expected):
    assert default_prompt(columns, example_columns) == expected


def test_two_columns_that_could_be_the_text_need_a_prompt():
    with pytest.raises(GramaryeError, match=r"\{title\}, \{summary\}"):
        default_prompt(["title", "summary"])


@pytest.mark.parametrize(("num_reworded", "quoted"), [(1, [("city",), ("day",)]), (2, [("day",)])])
def test_a_field_is_quoted_if_nine_in_ten_of_its_examples_are(num_reworded, quoted):
    pairs = [("Ghent, Monday", {"city": "Gent" if n < num_reworded else "Ghent", "day": "Monday"}) for n in range(10)]
    assert builder(TRIP, pairs).quoted == quoted


def test_a_shared_definition_is_quoted_only_where_the_examples_show_it():
    prompts = builder(ORDER, [("2 mugs to 0150", {"product": "mug", "to": {"zip": "0150"}, "from": {"zip": "9000"}})])
    properties = json.loads(prompts.constraint.source)["properties"]
    assert ["x-quote" in json.dumps(properties[name]) for name in ("to", "from", "product")] == [True, False, False]


def test_examples_are_turns_in_the_order_of_the_text_and_never_a_source_of_quotes():
    prompts = builder(ORDER, [("Gift: 2 mugs", {"product": "mugs", "count": 2, "gift": True, "tags": []})])
    assert turns(prompts, " 3 cups ") == ["Gift: 2 mugs", '{"count": 2, "product": "mugs", "gift": true}', "3 cups"]
    assert prompts.chat({"id": "7", "text": " 3 cups "}).quotable == ["3 cups"]


def test_many_examples_give_one_shared_start_and_then_the_nearest():
    pairs = [(f"Go to town{n} by road{n}", {"city": f"town{n}"}) for n in range(200)]
    first, second = (turns(builder(TRIP, pairs), f"By road{n}, please") for n in (7, 150))
    assert first[:20] == second[:20]
    assert (first[-3:-1], len(first)) == (["Go to town7 by road7", '[["town7", "city"]]'], 27)


def test_a_value_is_pointed_out_only_if_the_examples_usually_label_it():
    pairs = [("On Monday to Nice", {"city": "Nice", "day": "Monday"}), ("A nice monday", {"day": "monday"})]
    assert turns(builder(TRIP, pairs), "MONDAY is nice")[-1] == "MONDAY is nice"  # All of them are shown.
    shown = turns(builder(TRIP, [*pairs, ("Nice and dry", {}), *[("Hello", {})] * 11]), "MONDAY is nice")
    assert shown[-1] == 'MONDAY is nice\nKnown values: [["MONDAY", "day"]]'
    assert 'On Monday to Nice\nKnown values: [["Monday", "day"]]' in shown  # From the other example alone.


def test_examples_leave_half_of_the_context():
    pairs = [(f"{'word ' * 40}town{n}", {"city": f"town{n}"}) for n in range(50)]
    assert 1 < len(shown := turns(builder(TRIP, pairs, context=1000), "word")) < 13
    assert sum(map(len, shown)) < 1500
