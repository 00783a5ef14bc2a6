"""Pictures in chats and in the review, through the page's events and routes. The model names those that it sees."""

import base64
import io
import json
import re
from contextlib import contextmanager

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

from modules.extraction.journal import JobFile, Journal
from modules.extraction.tables.reading import open_table
from modules.webui.chat import composer
from modules.webui.chat import pictures as chat_pictures
from tests.support.browser import click, upload
from tests.support.cards import picture
from tests.support.chat_page import ChatPage
from tests.support.chat_window import ChatWindow
from tests.support.documents import pdf
from tests.support.scripted_loader import script, write_scripted_model
from tests.support.server import error_of

TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}" + script("Saw $sizes.") + "\n"
WIDE, TALL = picture("PNG", (64, 48)), picture("JPEG", (30, 90))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        name: write_scripted_model(folder / name, template=TEMPLATE, sees=name == "sees") for name in ("sees", "blind")
    }


@pytest.fixture(scope="module")
def server(serve, models):
    flags = ("--gradio-auth", "ann:secret-of-ann,bob:secret-of-bob", "--guest-quota", "1", "--ctx-size", "1024")
    with serve("--model", models["sees"], "--loader", "scripted", *flags) as server:
        server.http.auth = ("ann", "secret-of-ann")
        server.wait_for("ready")
        yield server


@pytest.fixture
def ann(server):
    return ChatWindow(server.http)


@pytest.fixture(scope="module")
def bob(server):
    with httpx.Client(base_url=server.url, auth=("bob", "secret-of-bob"), trust_env=False, timeout=60) as http:
        yield ChatWindow(http)


@contextmanager
def blind_model(server, models):
    def load(name):
        body = {"model_name": str(models[name]), "args": {"loader": "scripted"}}
        assert server.http.post("/v1/internal/model/load", json=body).status_code == 200

    load("blind")
    try:
        yield
    finally:
        load("sees")


def addresses_in(markup):
    return re.findall(r'<a href="(page/pictures/\w+)"', markup)


def noise(side, kind="PNG"):
    output = io.BytesIO()
    Image.merge("RGB", [Image.effect_noise((side, side), 99) for _ in "RGB"]).save(output, kind)
    return output.getvalue()


@pytest.mark.slow
def test_pictures_stay_through_every_change_of_the_conversation(ann):
    ann.attach({'<b>"wide".png': WIDE, "bad.png": WIDE[:60], "gone.png": picture(), "tall.jpg": TALL})
    assert "bad.png cannot be used: it is a damaged" in ann.problem
    assert 'alt="Picture: &lt;b&gt;&#34;wide&#34;.png"' in ann.view()["attached"]
    gone = addresses_in(ann.view()["attached"])[1]
    ann.detach(1, "gone.png")
    assert error_of(ann.http.get(gone)) == (404, "not_found")
    first = ann.chat
    ann.manage("new")
    assert ann.view()["attached"] == ""
    ann.manage("open", chat=first)

    both = "Saw 64x48,30x90."
    assert (ann.send(), ann.view()["attached"]) == (both, "")
    assert ann.act("regenerate") == ann.act("resend", 0, text="Again") == both
    ann.act("save", 0, text="Edited")
    ann.act("take-back")
    assert (len(addresses_in(ann.view()["attached"])), ann.send("Once more")) == (2, both)
    ann.act("branch")
    ann.manage("delete", chat=first)
    ann.manage("erase", chat=first)
    ann.attach({"again.png": WIDE})
    assert ann.send("And this?") == "Saw 64x48,30x90,64x48."
    assert "\ue001" not in "".join(ann.messages())


def test_a_picture_is_served_as_an_image_and_only_to_its_user(server, ann, bob):
    ann.attach({"page.html": picture("PNG", (900, 300)) + b"<script>alert(1)</script>"})
    [address] = addresses_in(ann.view()["attached"])
    for path, kind, size in ((address, "PNG", (900, 300)), (f"{address}/thumbnail", "WEBP", (560, 280))):
        response = ann.http.get(path)
        image, headers = Image.open(io.BytesIO(response.content)), response.headers
        assert (image.format, image.size, headers["content-type"]) == (kind, size, f"image/{kind.lower()}")
        assert (headers["x-content-type-options"], b"script" in response.content) == ("nosniff", False)
        assert headers["cache-control"].startswith("private, max-age")
        assert error_of(bob.http.get(path)) == (404, "not_found")
        assert server.http.get(path, auth=None).status_code == 401

    ann.send()
    theirs = json.loads(ann.exported())
    bob.upload(json.dumps(theirs | {"pictures": {}}))
    assert "is faulty (Field required)" in bob.problem
    bob.upload(json.dumps(theirs | {"pictures": dict.fromkeys(theirs["pictures"], base64.b64encode(TALL).decode())}))
    assert (bob.act("regenerate"), bob.http.get(address).status_code) == ("Saw 30x90.", 404)


def test_an_export_comes_back_with_its_pictures_checked(ann, bob):
    ann.attach({"wide.png": WIDE, "tall.jpg": TALL})
    ann.send("Look")
    exported, addresses = ann.exported(), addresses_in(ann.messages()[0])
    assert b"Look\n\n*Picture: wide.png*\n\n*Picture: tall.jpg*" in ann.exported("markdown")
    ann.upload(exported)
    assert addresses_in(ann.messages()[0]) == addresses
    bob.upload(exported)
    assert bob.act("regenerate") == "Saw 64x48,30x90."

    fields, before = json.loads(exported), bob.chat
    for data, words in (
        (base64.b64encode(b"<svg onload=a()>").decode(), "in the format SVG"),
        ("é", "not valid Base64"),
    ):
        bob.upload(json.dumps(fields | {"pictures": dict.fromkeys(fields["pictures"], data)}))
        assert ("picture wide.png" in bob.problem, words in bob.problem, bob.chat) == (True, True, before)


def test_a_guests_pictures_count_in_the_quota(bob):
    bob.manage("new")
    bob.attach({"first.png": noise(450), "second.png": noise(451)})
    assert ("1 MiB that you may store" in bob.problem, len(addresses_in(bob.view()["attached"]))) == (True, 1)
    bob.detach(0, "first.png")
    bob.attach({"second.png": noise(451)})
    assert bob.problem == ""


def test_old_pictures_give_way_with_their_turns_or_past_the_limit(ann, monkeypatch):
    ann.attach({"wide.png": WIDE})
    ann.send("x" * 300)
    ann.attach({"tall.jpg": TALL})
    with monkeypatch.context() as patch:
        patch.setattr(chat_pictures, "MAX_PICTURES", 1)
        assert ann.send("Two") == "Saw 30x90."
    assert "shown only the last 1 of the 2 pictures" in ann.messages()[-1]
    assert ann.send("y" * 150) == "Saw 30x90."
    assert "everything from “Two” on" in ann.messages()[-1]


@pytest.mark.parametrize(("mode", "side"), [("chat", 21), ("chat-instruct", 22)])
def test_a_character_sees_pictures(ann, models, mode, side):
    ann["mode"] = mode
    ann.attach({"a.png": picture("PNG", (side, side))})
    ann.send("Look")
    [address] = addresses_in(ann.messages()[0])
    assert 'class="speaker"' in ann.messages()[0]
    assert address.rpartition("/")[2] in (models["sees"] / "encoded.log").read_text()


def test_scanned_pages_go_to_the_model_within_the_limit(ann, monkeypatch):
    monkeypatch.setattr(composer, "MAX_MESSAGE_PICTURES", 2)
    ann.attach({"blank.pdf": pdf(None), "scan.pdf": noise(9, "PDF"), "mixed.pdf": pdf("One", ("Stamp",), None)})
    assert "blank.pdf cannot be used: its pages are blank" in ann.problem
    assert "mixed.pdf has no text on page 3. The message has no room" in ann.problem
    ann.attach({"more.png": WIDE, "more.pdf": noise(9, "PDF")})
    assert ("more.png was not attached" in ann.problem, "with fewer pictures" in ann.problem) == (True, True)
    assert re.findall('alt="Picture: (.*?)"', ann.view()["attached"]) == ["scan.pdf, page 1", "mixed.pdf, page 2"]
    assert re.fullmatch(r"Saw 102.x102.,102.x102.\.", ann.send("Read it"))


def test_a_model_that_cannot_see_says_so_and_the_chat_goes_on(server, models, ann):
    ann.attach({"wide.png": WIDE})
    ann.send("Look")
    with blind_model(server, models):
        ann.choose(str(models["blind"]))
        ann.attach({"scan.pdf": pdf(None), "mixed.pdf": pdf("One", None)})
        assert "scan.pdf cannot be used: it has no text, so it is probably a scan. Run OCR" in ann.problem
        assert "mixed.pdf has no text on page 2. The model cannot read a scan" in ann.problem
        assert ann.send("Go on") == "Saw ."
        assert "cannot see pictures, so it was not shown the one in this chat" in ann.messages()[-1]
        ann.attach({"tall.jpg": TALL})
        assert "cannot see pictures" in ann.problem
        ann.send("And this?")
        assert ("This model cannot see pictures" in ann.problem, len(ann.messages())) == (True, 4)
    ann.choose(str(models["sees"]))
    assert ann.send("And this?") == "Saw 64x48,30x90."


def test_the_review_shows_a_records_picture_to_the_jobs_user_alone(server, bob):
    (folder := server.data / "extraction/input/texts").mkdir(parents=True)
    for name, data in {"a.png": WIDE, "b.pdf": noise(9, "PDF"), "c.txt": b"Text"}.items():
        (folder / name).write_bytes(data)
    records = [{"input": row.values, "output": {"total": 3}, "error": None} for row in open_table(folder).rows()]
    journal = Journal(server.data / "extraction/results.jsonl")
    journal.path.write_text("".join(json.dumps(record) + "\n" for record in records))
    journal.write_job(JobFile(made_from={}, rows=len(records)))

    sources = [server.http.post(f"/page/extract/records/{position}", json={}).json()["source"] for position in range(3)]
    [photo], [scan], none = (re.findall('<img src="(.*?)"', source) for source in sources)
    assert ('alt="Picture: b.pdf#page=1"' in sources[1], "[picture" in "".join(sources), none) == (True, False, [])
    assert [Image.open(io.BytesIO(server.http.get(each).content)).size for each in (photo, scan)] == [
        (64, 48),
        (1024, 1024),
    ]
    assert error_of(bob.http.get(photo)) == error_of(server.http.get(photo.replace("/0/", "/1/"))) == (404, "not_found")
    next(server.data.rglob("a.png")).write_bytes(TALL)
    assert "a.png cannot be used: it has changed" in server.http.get(photo).json()["error"]["message"]


HAND_OVER = """(box, [kind, name, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  box.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def test_pictures_are_pasted_dropped_and_opened_by_keyboard(visit, server, models):
    page, fetched = visit(server, is_locked=True), []
    page.on("request", lambda request: "/pictures/" in request.url and fetched.append(request.url))
    page.get_by_label("User name").fill("ann")
    page.get_by_label("Password").fill("secret-of-ann")
    click(page, "Log in")
    chat = ChatPage(page)
    page.get_by_label("Instruct", exact=True).check()
    upload(page.locator("#attach input"), "gone.png", picture())
    for count, (kind, name, data) in enumerate(
        [("paste", "a.png", picture("PNG", (1800, 900))), ("drop", "b.jpg", TALL)], 1
    ):
        expect(page.locator("#attached img")).to_have_count(count)
        chat.box.evaluate(HAND_OVER, [kind, name, list(data)])
    expect(page.locator("#attached img")).to_have_count(3)
    click(page, "Remove gone.png")
    expect(page.locator("#attached img")).to_have_count(2)
    with blind_model(server, models):
        chat.submit("What is this?")
        expect(chat.problem).to_contain_text("This model cannot see pictures")
        expect(chat.box).to_have_value("What is this?")
    chat.send("What is this?")
    expect(chat.reply).to_have_text("Saw 1800x900,30x90.")
    assert all(address.endswith("/thumbnail") for address in fetched)

    (link := chat.messages.first.get_by_role("link", name="Picture: a.png")).press("Enter")
    enlarged = page.get_by_role("dialog", name="a.png").get_by_role("img")
    page.get_by_role("button", name="Actual size").press("Enter")
    expect(enlarged).to_have_js_property("width", 1800)
    page.keyboard.press("Escape")
    expect(link).to_be_focused()
