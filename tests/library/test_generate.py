"""What a program sends and gets back, on a model that says what it is told to."""

import dataclasses
import datetime
import enum
import io
import os
import pickle
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Literal, NotRequired, TypedDict
from unittest import mock

import gramarye
import numpy as np
import pytest
from gramarye import ErrorCode, GramaryeError, IncompleteReplyError
from gramarye.modules.library.frames import example_fields
from gramarye.modules.library.requests import constraint_fields
from PIL import Image
from pydantic import BaseModel, Field, NaiveDatetime, computed_field, field_validator

from tests.support.fork_server import child_processes
from tests.support.library import quick_library
from tests.support.scripted_loader import script, write_scripted_model
from tests.support.server import wait_until

pytestmark = pytest.mark.slow


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Parcel(BaseModel):
    colour: Colour
    sent_on: datetime.date = Field(alias="sent")


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


class Stop(TypedDict):
    city: str


class Route(TypedDict):
    stops: list[Stop]
    note: NotRequired[str]


class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def _is_even(cls, n):
        assert n % 2 == 0
        return n


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("library") / "model", sees=True)


@pytest.fixture(scope="module")
def model(folder):
    (grammars := folder.parent / "data/grammars").mkdir(parents=True)
    (grammars / "no.gbnf").write_text('root ::= "no"')
    settings = {"loader": "scripted", "parallel": 1, "ctx_size": 2000, "user_data_dir": grammars.parent}
    # The thread that loads it ends, and the model must not end with it.
    with quick_library(is_forked=False), ThreadPoolExecutor() as pool:
        loaded = pool.submit(gramarye.load, folder, **settings).result()
    with loaded:
        yield loaded


@pytest.mark.parametrize(
    ("schema", "said", "expected"),
    [
        (Parcel, '{"colour": "red", "sent": "2024-02-29"}', Parcel(colour=Colour.RED, sent=datetime.date(2024, 2, 29))),
        (Point, '{"x": 3}', Point(3, 0)),
        (list[Point], '[{"x": 1, "y": 2}]', [Point(1, 2)]),
        (Route, '{"stops": [{"city": "Ghent"}]}', {"stops": [{"city": "Ghent"}]}),
        (Colour, '"blue"', Colour.BLUE),
        (Decimal, '"12.50 euros"', Decimal("12.50")),
        (datetime.datetime, '"2024-01-02T10:00:00"', datetime.datetime(2024, 1, 2, 10)),
        (datetime.datetime, '"2024-01-02T10:00:00Z"', datetime.datetime(2024, 1, 2, 10, tzinfo=datetime.UTC)),
        (NaiveDatetime, '"2024-01-02T10:00:00"', datetime.datetime(2024, 1, 2, 10)),
        (datetime.time, '"10:30:00"', datetime.time(10, 30)),
        (int | None, "null", None),
        ({"type": "array", "items": {"type": "integer"}}, "[1, 2]", [1, 2]),
        ({}, "[true]", [True]),
    ],
)
def test_a_schema_gives_its_own_kind_of_value(model, schema, said, expected):
    value = model.generate(script(said), schema=schema, options={"show_schema": False})
    assert (value, type(value)) == (expected, type(expected))


def test_a_set_of_choices_has_one_order():
    assert constraint_fields({"choice": set("hgfedcba")}, None) == {"choice": list("abcdefgh")}


def test_a_refusal_names_connects_own_keyword():
    refusal = GramaryeError(ErrorCode.MODEL_NOT_FOUND, "Give one of these as served_model: a.", "served_model")
    refusing = mock.patch("gramarye.modules.library.model.Model", side_effect=refusal)
    with refusing, pytest.raises(GramaryeError, match="as model: a"):
        gramarye.connect(model="b")


def test_each_kind_of_constraint_holds(model, tmp_path):
    (tmp_path / "no.lark").write_text('start: "no"')
    kinds = [{"grammar": 'root ::= "no"'}, {"grammar": tmp_path / "no.lark"}, {"regex": "no"}, {"choice": {"no"}}]
    kinds += [{"choice": Literal["no"], "options": None}, {"grammar_name": "no.gbnf"}]
    assert [model.generate(script("yes"), **kind) for kind in kinds] == ["no"] * 6
    assert model.extract([script("yes")], grammar_name="no.gbnf", examples=[]).output.tolist() == ["no"]
    with pytest.raises(GramaryeError, match="item 0: "):
        model.train([("Well?", "yes")] * 10, grammar_name="no.gbnf", out=tmp_path / "adapter")
    assert model.generate(script("YES"), regex=re.compile("yes|no", re.IGNORECASE)) == "YES"


def test_a_prompt_is_a_text_or_messages_or_raw(model):
    long = "é and more than sixteen tokens"
    assert model.generate([{"role": "user", "content": script("Hi")}], system="Be brief.", seed=np.int64(1)) == "Hi"
    assert model.generate(script(long), raw=True) == long


def test_pictures_are_files_bytes_or_images(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (30, 20)).save("a.jpg")
    Image.new("L", (40, 10)).save(data := io.BytesIO(), "PNG")
    pictures = ["a.jpg", data.getvalue(), Image.new("CMYK", (8, 9))]
    assert model.generate(script("$sizes"), pictures=pictures) == "30x20,40x10,8x9"


@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ({"regex": "a+b", "max_tokens": 3}, ErrorCode.CONSTRAINT_VIOLATED, "aaa"),
        ({"regex": "a+", "max_tokens": 2}, ErrorCode.CONSTRAINT_VIOLATED, "aa"),  # It matches only by chance.
        ({"options": {"truncation_length": 60}}, ErrorCode.CONTEXT_LENGTH_EXCEEDED, "a+"),
    ],
)
def test_an_incomplete_reply_raises_with_the_text_so_far(model, options, code, text):
    for ask in (model.generate, lambda *arguments, **options: list(model.stream(*arguments, **options))):
        with pytest.raises(IncompleteReplyError) as caught:
            ask(script("a", loop=True), **options)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert copy.code == code
        assert re.fullmatch(text, copy.text)


def test_a_continued_reply_gives_the_whole_value(model):
    chat = [{"role": "user", "content": script('{"x": 12}')}, {"role": "assistant", "content": '{"x": 1'}]
    going_on = {"continue_": True, "show_schema": False, "chat_template": "{{ messages | join(attribute='content') }}"}
    assert model.generate(chat, schema=Point, options=going_on) == Point(12)
    assert model.generate(script("2}"), schema=Point, raw=True, options={"answer_start": '{"x": 1'}) == Point(12)


def test_an_example_is_shown_as_its_schema_asks_for_it():
    class Meeting(BaseModel):
        who: str = Field(validation_alias="name", serialization_alias="Name")
        parcels: list[Parcel]

        @computed_field
        def initial(self) -> str:
            return self.who[0]

    given = {"name": "Ann", "parcels": [{"colour": "red", "sent": "2024-02-29"}]}
    assert example_fields([("Ann.", Meeting(**given))], "examples") == {"pairs": [["Ann.", given]]}


def test_free_text_may_end_at_the_callers_limit(model):
    stream = model.stream(script("ab", loop=True), max_tokens=4)
    assert "".join(stream) == "abab"
    assert (stream.reply.finish_reason, stream.reply.num_completion_tokens) == ("length", 4)


def test_a_constraint_is_greedy_unless_a_sampler_is_set(model):
    close_call = script("a", logits={str(ord("b")): 49.9})
    assert {model.generate(close_call, regex="[ab]", repetition_penalty=1) for _ in range(20)} == {"a"}
    assert {model.generate(close_call, regex="[ab]", seed=seed) for seed in range(20)} == {"a", "b"}


def test_an_answer_that_the_class_refuses_raises(model):
    with pytest.raises(GramaryeError, match=r"The class refuses the answer \(n: ") as caught:
        model.generate(script('{"n": 3}'), schema=Even)
    assert caught.value.details["text"] == '{"n": 3}'


def test_a_value_that_a_limit_cut_gives_a_warning_at_the_callers_line(model):
    with pytest.warns(gramarye.GramaryeWarning, match="maxLength") as caught:
        assert model.generate(script('"abcdef"'), schema={"type": "string", "maxLength": 2}) == "ab"
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 0}, "Did you mean temperature"),
        ({"images": ["a.png"]}, "Did you mean pictures"),
        ({"stream": True}, "stream method"),
        ({"temperature": "hot"}, "temperature: "),
        ({"regex": ""}, "regex is empty"),
        ({"choice": "yes"}, "choice takes a list"),
        ({"regex": "a", "schema": Point}, "has schema and regex"),
        ({"schema": Point(1)}, "not a Point object"),
        ({"schema": io.StringIO}, "StringIO has no JSON Schema"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "my.gbnf"}, r"give pathlib.Path\('my.gbnf'\)"),
        ({"regex": "a", "raw": True, "options": {"continue_": True}}, "as answer_start"),
        ({"pictures": ["missing.png"]}, "missing.png cannot be read"),
        ({"system": "so long " * 2**21}, "at most 16 MiB"),
        ({"stop": object()}, "cannot be sent as JSON"),
    ],
)
def test_a_mistake_is_named(model, options, message):
    with pytest.raises(GramaryeError, match=message):
        model.generate(script("a"), **options)


def test_several_threads_get_their_own_replies(model):
    texts = [f"reply {number}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: model.generate(script(text)), texts)) == texts


def test_a_dropped_stream_frees_the_only_slot(model):
    for piece in model.stream(script("a", loop=True, delay=0.2)):
        assert piece == "a"
        break
    assert model.generate(script("next")) == "next"


def test_ctrl_c_frees_the_only_slot(model, tmp_path):
    def interrupt():
        wait_until((tmp_path / "begun").exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        model.generate(script("a", loop=True, delay=0.2, clock=str(tmp_path / "begun")))
    assert model.generate(script("next")) == "next"


def test_check_judges_constraints_and_texts(model):
    result = model.check(["2024", "20", "year"], regex="[0-9]{4}")
    assert [(each.status, each.offset) for each in result.verdicts] == [("complete", 4), ("prefix", 2), ("invalid", 0)]
    assert not result
    assert model.check('{ "x":1 }', schema=Point)
    assert "Line 1" in model.check(grammar="root ::= missing").errors[0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_can_neither_use_the_model_nor_close_it(model):
    if (pid := os.fork()) == 0:
        try:
            model.close()
            model.generate(script("a"))
        except GramaryeError as error:
            os._exit("this is a fork" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    with pytest.raises(GramaryeError, match="cannot be pickled"):
        pickle.dumps(model.generate)  # As a process pool would.
    assert model.generate(script("a")) == "a"


def test_a_crash_of_the_worker_is_an_error_and_the_model_comes_back(model):
    with pytest.raises(GramaryeError, match="GGML_ASSERT"):
        model.generate(script("ab", fault="abort", at=1))
    assert model.generate(script("back")) == "back"


def test_a_call_does_not_wait_for_a_process_that_was_killed(tmp_path):
    before, folder = child_processes(), write_scripted_model(tmp_path / "model", load_fault="hang")
    service = gramarye.modules.library.process.ServiceProcess()
    (child,) = wait_until(lambda: child_processes() - before)
    threading.Timer(0.05, child.send_signal, [signal.SIGKILL]).start()
    with pytest.raises(GramaryeError, match="killed by SIGKILL"):
        service.call("load", {"model": folder, "settings": {}})
    service.close()
    with pytest.raises(GramaryeError, match="is closed"):
        service.call("check", {})


def test_a_failed_load_leaves_no_process(folder):
    before = child_processes()
    with pytest.raises(GramaryeError, match="did you mean ctx_size"):
        gramarye.load(folder, ctx_sise=100)
    assert child_processes() <= before
