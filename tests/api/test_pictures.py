"""Pictures in the three chat APIs, as the official clients send them. The scripted model says their sizes."""

import base64
import json

import anthropic
import openai
import pytest

from modules.api.endpoints import MAX_BODY_BYTES, MAX_CHAT_BYTES
from modules.conversation.pictures import MAX_PICTURE_BYTES, MAX_PICTURES
from tests.api.test_anthropic import client_of
from tests.conversation.test_pictures import flag, saved
from tests.support.clients import openai_client
from tests.support.scripted_loader import PICTURE_TOKENS, script, write_scripted_model
from tests.support.server import error_of

ASK = script("[$sizes]")
WHOLE_CHAT = "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}|{% endfor %}"
TEMPLATE = "{% for m in messages[:-1] %}{{ m.content }}{% endfor %}{{ messages[-1].content | trim }}\n\n"
WIDE, TALL = (base64.b64encode(saved(flag(size), "JPEG")).decode() for size in ((64, 32), (10, 20)))
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def url(encoded):
    return encoded if ":" in encoded else f"data:image/png;base64,{encoded}"


def image_url(encoded):
    return {"type": "image_url", "image_url": {"url": url(encoded), "detail": "auto"}}


def input_image(encoded):
    return {"type": "input_image", "image_url": url(encoded), "detail": "auto"}


def image(encoded):
    source = {"type": "base64", "media_type": "image/jpeg", "data": encoded}
    return {"type": "image", "source": {"type": "url", "url": encoded} if ":" in encoded else source}


def user(*parts, kind="text"):
    return {"role": "user", "content": [{"type": kind, "text": p} if isinstance(p, str) else p for p in parts]}


def completions(server, own=(), from_tool=()):
    result = {"role": "tool", "tool_call_id": "c1", "content": list(map(image_url, from_tool))}
    history = [user("Look."), {"role": "assistant", "tool_calls": [CALL]}, result] * bool(from_tool)
    with openai_client(server) as client:
        messages = [*history, user(*map(image_url, own), ASK)]
        reply = client.chat.completions.create(model="any", messages=messages, temperature=0)
    return reply.choices[0].message.content, reply.model_extra.get("warnings", [])


def responses(server, own=(), from_tool=()):
    call = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c1", "output": list(map(input_image, from_tool))}
    history = [{"role": "user", "content": "Look."}, call, result] * bool(from_tool)
    with openai_client(server) as client:
        items = [*history, user(*map(input_image, own), ASK, kind="input_text")]
        with client.responses.stream(model="any", input=items, temperature=0) as stream:
            reply = stream.get_final_response()
    return reply.output_text, reply.model_extra.get("warnings", [])


def messages(server, own=(), from_tool=()):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": list(map(image, from_tool))}
    history = [user("Look."), call, user(result)] * bool(from_tool)
    with client_of(server) as client:
        chat = [*history, user(*map(image, own), ASK)]
        reply = client.messages.create(model="any", messages=chat, max_tokens=900, extra_body={"temperature": 0})
    return reply.content[0].text, reply.model_extra.get("warnings", [])


in_each_api = pytest.mark.parametrize("ask", [completions, responses, messages])
REFUSALS = (openai.APIStatusError, anthropic.APIStatusError)


@pytest.fixture(scope="module")
def seeing(serve, scripted_model, tmp_path_factory):
    model = write_scripted_model(tmp_path_factory.mktemp("model") / "sees", sees=True, template=TEMPLATE)
    with serve("--model", model, "--loader", "scripted", "--ctx-size", "8192", "--nowebui") as server:
        server.wait_for("ready")
        yield server


def prompt_for(server, *chat):
    body = {"messages": chat, "chat_template": WHOLE_CHAT}
    return server.http.post("/v1/internal/chat-prompt", json=body).json()["prompt"]


@in_each_api
def test_pictures_reach_the_model_in_order(seeing, ask):
    assert ask(seeing, [WIDE, TALL, WIDE]) == ("[64x32,10x20,64x32]", [])
    assert ask(seeing, [WIDE], from_tool=[TALL])[0] == "[10x20,64x32]"


@in_each_api
@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ("http://127.0.0.1/cat.png", "Picture 2 is an address, and this server fetches none"),
        ("not base64!", "Picture 2 is not valid base64"),
        (WIDE[:-60], "Picture 2 cannot be used: it is a damaged or incomplete JPEG"),
    ],
    ids=["address", "base64", "cut"],
)
def test_a_bad_picture_is_refused_unless_a_tool_gave_it(seeing, ask, sent, cause):
    with pytest.raises(REFUSALS, match=cause) as refusal:
        ask(seeing, [WIDE, sent])
    assert refusal.value.status_code == 400
    text, warnings = ask(seeing, from_tool=[WIDE, sent])
    assert text == "[64x32]"
    assert cause in warnings[0]


def test_a_file_id_is_refused(seeing):
    bodies = {
        "/v1/responses": {"input": [user({"type": "input_image", "file_id": "file_1"})]},
        "/v1/messages/count_tokens": {
            "messages": [user({"type": "image", "source": {"type": "file", "file_id": "f"}})]
        },
    }
    for path, body in bodies.items():
        assert "keeps and fetches no files" in seeing.http.post(path, json=body).json()["error"]["message"]


@in_each_api
def test_a_model_that_cannot_see_refuses_a_question_but_goes_on_with_an_agent(scripted_server, ask):
    with pytest.raises(REFUSALS, match="cannot see pictures"):
        ask(scripted_server, [WIDE])
    text, warnings = ask(scripted_server, [WIDE], from_tool=[TALL])
    assert text == "[]"
    assert warnings[0] == "A picture was left out, and the model was told so. This model cannot see pictures."


def test_a_picture_or_its_note_keeps_its_place(seeing, scripted_server):
    chat = user("One", "two", image_url(WIDE), "three"), {"role": "assistant", "content": "Yes"}, user("More")
    assert prompt_for(seeing, *chat) == "user:One\ntwo[picture]three|assistant:Yes|user:More|"
    assert "two[A picture was left out here. This model cannot see pictures.]three" in prompt_for(
        scripted_server, *chat
    )
    assert error_of(seeing.chat("", messages=[user(image_url(WIDE)) | {"role": "system"}])) == (400, "unsupported")


def test_past_the_limit_a_tools_oldest_pictures_give_way(seeing):
    with pytest.raises(REFUSALS, match=f"at most {MAX_PICTURES} pictures"):
        completions(seeing, [TALL] * (MAX_PICTURES + 1))
    result = {"role": "tool", "content": [image_url(TALL)] * (MAX_PICTURES + 1)}
    shown = prompt_for(seeing, user(image_url(WIDE)), {"role": "assistant", "tool_calls": [CALL]}, result)
    assert (shown.count("[picture]"), shown.count("Only the latest")) == (MAX_PICTURES, 2)
    assert shown.startswith("user:[picture]")
    assert shown.rindex("Only the latest") < shown.index("[picture][picture]")


def test_the_count_of_tokens_is_that_of_the_request(seeing):
    with client_of(seeing) as client:
        chat = [user(image(WIDE), ASK)]
        count = client.messages.count_tokens(model="any", messages=chat).input_tokens
        plain = client.messages.count_tokens(model="any", messages=[user(ASK)]).input_tokens
        usage = client.messages.create(model="any", messages=chat, max_tokens=1).usage
    assert count == plain + PICTURE_TOKENS == usage.input_tokens + usage.cache_read_input_tokens


def test_the_list_of_models_says_which_see(seeing, scripted_server):
    assert [each.http.get("/v1/models").json()["data"][0]["vision"] for each in (seeing, scripted_server)] == [
        True,
        False,
    ]


@pytest.mark.slow
def test_only_pictures_may_take_a_body_past_the_usual_limit(seeing):
    assert MAX_PICTURE_BYTES * 4 / 3 < MAX_CHAT_BYTES
    large = base64.b64encode(saved(flag(), "JPEG") + bytes(MAX_BODY_BYTES)).decode()
    assert completions(seeing, [large])[0] == "[64x32]"
    body = json.dumps({"messages": [user(image_url(WIDE), "word " * (MAX_BODY_BYTES // 5 + 1))]})
    refused = seeing.http.post("/v1/chat/completions", content=body)
    assert error_of(refused) == (413, "too_large")
    assert "16 MiB, or 96 MiB with its pictures" in refused.json()["error"]["message"]
