"""Long texts, on a model in this process that answers each question by a rule."""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.generation import ChatFormat, ModelInfo, ReplySettings
from modules.contracts.loader import Capacity
from modules.contracts.parameters import SamplingParams
from modules.extraction.joining import PartValue, join
from modules.extraction.parts import Part, part_schema
from modules.extraction.prompts import PromptBuilder
from modules.extraction.recipe import Example, PromptTemplate, Recipe
from modules.extraction.record_schema import RecordSchema, leaves, pointer_of
from modules.extraction.row_runner import RowRunner
from modules.extraction.tables.reading import open_table
from modules.extraction.tables.table import Row
from tests.support.documents import pdf
from tests.support.reciting_engine import RecitingEngine, RecitingLoader

pytestmark = pytest.mark.anyio

CONTEXT = 1200
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
FILLER = "Nothing of note happened here. "


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def listed(items, **more):
    return {"type": "array", "items": items, **more}


ORDER = record(city=TEXT, total=NUMBER, codes=listed(TEXT))


def read_order(question):
    found = {"city": re.findall(r"City: (\w+)", question), "total": list(map(int, re.findall(r"Sum: (\d+)", question)))}
    return {key: each[0] for key, each in found.items() if each} | {"codes": re.findall(r"X\d+", question)}


class RuleEngine(RecitingEngine):
    def __init__(self, rule):
        loader = RecitingLoader()
        loader.capacity = Capacity(CONTEXT, 1, CONTEXT, CONTEXT)
        super().__init__(loader, ChatFormat(TEMPLATE))
        self._rule, self.prompts = rule, []

    async def describe(self):
        return ModelInfo("rule", "cpu", CONTEXT, self.chat_format)

    async def generate(self, request):
        self.prompts.append(request.prompt)
        self._loader.wanted = json.dumps(self._rule(request.prompt.rsplit("<user>", 1)[1])).encode()
        async for event in super().generate(request):
            yield event


async def extract(generator, row, schema=ORDER, rule=read_order, prompt="{text}", max_tokens=200, **changes):
    row = Row("row 1", {"text": row}) if isinstance(row, str) else row
    settings = ReplySettings(SamplingParams(temperature=0), max_tokens, shrink_to_fit=True, show_schema=False)
    recipe = Recipe("model", prompt, Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(schema)), settings)
    recipe, engine = replace(recipe, **changes), RuleEngine(rule)
    prompts = PromptBuilder(recipe, PromptTemplate(prompt, list(row.values)), CONTEXT)

    async def rows():
        yield row

    (found,) = [each async for each in RowRunner(recipe, prompts, generator, engine, 1).records(rows())]
    return found, engine.prompts


def quoted(found, pointer):
    evidence = found["fields"][pointer]
    return found["input"][evidence["column"]][slice(*evidence["span"])]


async def test_a_long_pdf_gives_each_value_once_with_its_span_and_page(tmp_path, generator):
    pages = [" ".join(f"Item X{10 * page + item} was sent out today." for item in range(10)) for page in range(1, 9)]
    pages[2] += " City: Ghent."
    pages[7] += " Sum: 4711."
    (tmp_path / "order.pdf").write_bytes(pdf(*pages))
    (row,) = (await asyncio.to_thread(open_table, tmp_path / "order.pdf")).rows()
    found, prompts = await extract(generator, row, max_tokens=300, quote=True)
    codes = [f"X{number}" for number in range(10, 90)]
    assert found["output"] == {"city": "Ghent", "total": 4711, "codes": codes}
    assert sum(prompt.count("Item X") for prompt in prompts) > len(codes)
    assert all(re.fullmatch(r"<user>[A-Z].*\.\n<assistant>", prompt, re.S) for prompt in prompts)
    for steps, value in leaves(found["output"]):
        assert quoted(found, pointer_of(steps)) == str(value)
    expected = [3, 8, *(number // 10 for number in range(10, 90))]
    assert [evidence["page"] for evidence in found["fields"].values()] == expected
    assert found["page_starts"] == {"text": list(row.page_starts["text"])}


@pytest.mark.parametrize(
    "filler", ["没有什么特别的事情" * 90, "Grüße\r\n" * 300, " " * 30_000], ids=["CJK", "CRLF", "blank"]
)
async def test_spans_are_in_the_cell_as_it_was_given(generator, filler):
    row = Row("row 1", {"id": "City: Oslo", "text": f" X1 {filler} Sum: 5 X1 ", "more": f"{FILLER * 40} X2"})
    found, _ = await extract(generator, row, prompt="{id} {text} {more}")
    assert found["output"] == {"city": "Oslo", "total": 5, "codes": ["X1", "X1", "X2"]}
    assert [quoted(found, pointer) for pointer in found["fields"]] == ["Oslo", "5", "X1", "X1", "X2"]


@pytest.mark.parametrize(
    ("schema", "cause"), [(ORDER, "total"), (record(city=TEXT, codes=listed(TEXT, maxItems=1)), "/codes")]
)
async def test_a_joined_record_that_breaks_the_schema_fails(generator, schema, cause):
    found, _ = await extract(generator, f"X1 {FILLER * 60} X2", schema)
    assert (found["output"], found["error"]["code"]) == (None, "constraint_violated")
    assert cause in found["error"]["message"]
    assert json.loads(found["error"]["text"]) == {"city": "", "codes": ["X1", "X2"]}


async def test_a_failed_part_fails_the_row_and_is_named(generator):
    found, _ = await extract(generator, f"{FILLER * 40} City: {'a' * 60}", max_tokens=30)
    assert found["error"]["code"] == "incomplete"
    assert found["error"]["message"].startswith("Part 2 of 2, characters")


async def test_a_reply_that_the_context_cut_off_gets_more_room(generator):
    codes = [f"X{number}" for number in range(100, 180)]
    found, _ = await extract(generator, f"City: A Sum: 1 {' to go, '.join(codes)[:860]}", max_tokens=1000)
    assert found["output"]["codes"] == codes[:72]


async def test_examples_give_way_to_the_text(generator):
    texts = [f"{FILLER * 2}City: C{number} Sum: {number}" for number in range(4)]
    examples = tuple(Example({"text": text}, read_order(text)) for text in texts)
    for length, is_whole in ((14, True), (40, False)):
        found, prompts = await extract(generator, f"{FILLER * length} Sum: 9", examples=examples, max_tokens=250)
        assert (found["output"]["total"], len(prompts) == 1) == (9, is_whole)
        assert 1 < prompts[0].count("<user>") < 5


async def test_a_grammar_and_a_long_prompt_cannot_be_asked_in_parts(generator):
    found, _ = await extract(generator, FILLER * 60, constraint=Constraint(ConstraintKind.GBNF, 'root ::= "ok"'))
    assert "only under a JSON Schema" in found["error"]["message"]
    found, _ = await extract(generator, FILLER * 60, prompt=FILLER * 40 + "{text}")
    assert "The prompt's own words" in found["error"]["message"]


def test_only_items_keep_their_required_fields():
    party = {"$ref": "#/$defs/Party"}
    schema = record(buyer=party, others=listed(party, minItems=1)) | {"$defs": {"Party": record(name=TEXT)}}
    fields = RecordSchema(part_schema(json.dumps(schema))).fields
    assert [path for path, field in fields.items() if field.is_required and path and path[-1]] == [
        ("others", None, "name")
    ]


def joined(schema, text, *parts):
    """Each part is its start, its end, its answer and its confidence."""
    answers = []
    for start, end, value, confidence in parts:
        fields = {}
        for steps, leaf in leaves(value):
            place = text[start:end].find(str(leaf))
            where = {"span": [place, place + len(str(leaf))], "column": "text"} if place >= 0 else {"span": None}
            fields[pointer_of(steps)] = {"confidence": confidence, **where}
        answers.append(PartValue(Part("text", start, end, {}), value, fields))
    return join(answers, RecordSchema(json.dumps(schema)))


@pytest.mark.parametrize(
    ("first", "second", "value", "confidence"),
    [
        (("Oslo", 0.6), ("Lima", 0.9), "Lima", 0.54),
        (("Oslo", 0.6), (None, 1.0), "Oslo", 0.6),
        (("Oslo", 0.6), ("Made up", 0.9), "Oslo", 0.24),
        ((True, 0.6), (False, 0.9), True, 0.24),
        ((None, 0.6), (None, 0.9), None, 0.6),
    ],
)
def test_a_scalar_is_the_surest_that_the_text_bears_out(first, second, value, confidence):
    parts = (0, 8, {"a": first[0]}, first[1]), (5, 13, {"a": second[0]}, second[1])
    output, fields = joined(record(a={}), "Oslo and Lima", *parts)
    assert (output, fields["/a"]["confidence"]) == ({"a": value}, confidence)


def test_an_item_that_a_border_cut_is_completed_by_the_next_part():
    text = "nut 5 EUR, hex bolt 7 EUR, pin 5 EUR"
    nut, bolt, pin = ({"name": n, "price": p, "unit": "EUR"} for n, p in (("nut", 5), ("hex bolt", 7), ("pin", 5)))
    parts = (0, 14, [nut, {"name": "hex", "price": 0, "unit": "EUR"}], 0.9), (11, 36, [bolt, pin], 0.8)
    output, fields = joined(listed(record(name=TEXT, price=NUMBER, unit=TEXT)), text, *parts)
    assert output == [nut, bolt, pin]
    assert fields["/1/name"] == {"confidence": 0.8, "span": [11, 19], "column": "text"}


def test_required_fields_that_no_part_fills_are_empty():
    schema = record(buyer=record(name=TEXT), extra={"type": "object"}, tags=listed(TEXT))
    output, fields = joined(schema, "a b", (0, 2, {}, 0.7), (1, 3, {}, 0.9))
    assert output == {"buyer": {"name": ""}, "extra": {}, "tags": []}
    assert fields == {pointer: {"confidence": 0.7, "span": None} for pointer in ("/buyer/name", "/extra", "/tags")}


def test_labels_and_unique_items_are_listed_once():
    parts = (0, 3, ["a", "law"], 1), (2, 5, [], 1), (4, 7, ["a", "law"], 1)
    assert joined(listed(TEXT), "a b c a", *parts)[0] == ["a", "law", "a"]
    assert joined(listed(TEXT, uniqueItems=True), "a b c a", *parts)[0] == ["a", "law"]
