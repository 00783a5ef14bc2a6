"""Two users of one server, which they reach through a proxy that rewrites Host and serves it under a path."""

import re
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect

from modules.api.accounts import FREE_ATTEMPTS
from modules.grammar.field_table import FieldRow
from modules.store.accounts import read_names
from modules.store.named_files import remove_named
from modules.store.paths import UserData
from tests.support.browser import answer, click, open_tab, wait_until_ready
from tests.support.chat_page import ChatPage
from tests.support.extract_window import Window
from tests.support.proxy import reverse_proxy
from tests.support.scripted_loader import script
from tests.support.server import FORKED, Server, error_of, sse_chunks, text_of, wait_until

pytestmark = pytest.mark.slow

PASSWORDS = {name: f"secret-of-{name}" for name in ("ann", "bob", "eve", "gus", "ida")}
ENDLESS = script("la ", loop=True, delay=0.1)


@pytest.fixture(scope="module")
def shared(scripted_model, tmp_path_factory):
    accounts = ",".join(map(":".join, PASSWORDS.items()))
    flags = ["--gradio-auth", accounts, "--subpath", "llm", "--allowed-origins", "https://app.test", "--verbose"]
    limits = ["--max-user-queue", "2", "--guest-quota", "1"]
    folder = tmp_path_factory.mktemp("server")
    with (
        Server.scripted(folder, scripted_model, *flags, *limits, command=FORKED) as server,
        reverse_proxy(server.url, stripped="/llm") as port,
    ):
        server.wait_for("ready")
        yield SimpleNamespace(url=f"http://localhost:{port}/llm", data=server.data, direct=server, model=scripted_model)
    assert "secret-of" not in server.log.read_text()


def client_of(shared, name):
    return httpx.Client(base_url=shared.url, auth=(name, PASSWORDS[name]), trust_env=False, timeout=60)


def log_in(page, name):
    page.get_by_label("User name").fill(name)
    page.get_by_label("Password").fill(PASSWORDS[name])
    click(page, "Log in")
    wait_until_ready(page)
    return ChatPage(page)


def test_two_users_see_and_stop_nothing_of_each_other(visit, shared):
    (shared.data / "grammars/canary.gbnf").write_text('root ::= "canary"')
    ann, pages = visit(shared, is_locked=True), []
    ann.on("request", lambda request: "/run/" in request.url and pages.append(request.post_data_json["session_hash"]))
    ann = log_in(ann, "ann")
    ann.page.locator("#system-prompt textarea").fill("canary-42")
    ann.send(script("canary-41"))
    ann.begin(ENDLESS)
    chat_id = parse_qs(urlsplit(ann.page.url).query)["chat"][0]

    bob = log_in(visit(shared, query=f"?chat={chat_id}&tab=models", is_locked=True), "bob")
    expect(bob.page.locator("#toasts")).to_contain_text("a tab that you do not have")
    expect(bob.page).to_have_url(re.compile(r"/llm/\?chat=\w+$"))
    expect(bob.page.locator("#chat-list")).to_contain_text("will be listed here")
    expect(bob.page.get_by_role("tab", name="Models")).to_be_hidden()
    expect(bob.page.locator("#system-prompt textarea")).to_have_value("")
    for fields in ({"action": "export", "format": "json"}, {"action": "open"}, {"action": "rename", "text": "x"}):
        press(bob.page, fields | {"chat": chat_id})
        expect(bob.problem).to_contain_text("has been deleted")
    press(bob.page, {"action": "delete", "chat": chat_id})
    bob.begin(ENDLESS)
    click(bob.page, "Stop")
    expect(bob.facts).to_contain_text("Stopped")
    open_tab(bob.page, "Grammar")
    expect(bob.page.locator("#grammar-tab")).to_contain_text("chess.gbnf")
    assert "canary" not in bob.page.content()

    with client_of(shared, "bob") as as_bob, client_of(shared, "ann") as as_ann:
        ticket = as_ann.post("/page/uploads?name=a.txt", content="canary").json()["ticket"]
        assert error_of(as_bob.get(f"/page/downloads/{ticket}")) == (404, "not_found")
        assert "canary" not in as_bob.post(f"/page/chats/{chat_id}", json={"known": []}).text
        assert chat_id not in as_bob.get("/page/chats?words=canary").text
        assert chat_id in as_ann.get("/page/chats?words=canary").text
        assert as_bob.get(f"/gradio_api/queue/data?session_hash={pages[0]}").status_code == 403
        assert as_bob.post("/gradio_api/cancel", json={"session_hash": pages[0]}).status_code == 403
        assert as_bob.post("/v1/internal/stop-generation").status_code == 200
        ann.wait_for_more_text()
        as_ann.post("/v1/internal/stop-generation")
    ann.wait_for_reply()
    assert str(shared.model.parent) in ann.page.content()
    assert str(shared.model.parent) not in bob.page.content()


def test_no_tab_keeps_anything_of_the_user_before(visit, complaints, shared):
    front = log_in(visit(shared, is_locked=True), "ann")
    context, back = front.page.context, front.page.context.new_page()
    back.goto(f"{shared.url}/")
    wait_until_ready(back)
    ChatPage(back).send(script("canary-1"))
    ChatPage(back).box.fill("canary-2")
    front.box.fill("canary-3")
    assert sorted(cookie["path"] for cookie in context.cookies()) == ["/", "/llm/login"]

    def holds_canary(page):
        return "canary" in page.content() + page.evaluate("JSON.stringify([sessionStorage, localStorage])")

    assert complaints == []
    click(front.page, "Account")
    click(front.page, "Log out ann")
    for page in (front.page, back):
        expect(page.get_by_label("User name")).to_be_visible()
        assert not holds_canary(page)
    front.page.close()

    # A login that has run out keeps the draft for its user.
    ann = log_in(back, "ann")
    ann.box.fill("canary-4")
    context.clear_cookies()
    expect(log_in(back, "ann").box).to_have_value("canary-4")

    # The cookie changes, and the tab hears nothing of it before it saves.
    back.route("**/page/status*", lambda route: route.fulfill(json={"state": "ready", "html": ""}))
    open_tab(back, "Notebook")
    expect(back.get_by_label("Notebook text")).to_be_enabled()
    notebook = back.get_by_label("Notebook text").element_handle()
    with back.expect_event("load"):
        context.request.post(f"{shared.url}/login", form={"username": "eve", "password": PASSWORDS["eve"]})
        with suppress(PlaywrightError):  # An earlier save that was still pending can make the tab leave first.
            notebook.fill("canary-5", timeout=10_000)
    back.unroute("**/page/status*")
    wait_until_ready(back)
    click(back, "Account")
    expect(back.get_by_role("button", name="Log out eve")).to_be_visible()
    back.keyboard.press("Escape")
    open_tab(back, "Chat")
    expect(back.locator("#chat-list")).to_contain_text("will be listed here")
    assert not holds_canary(back)
    assert ChatPage(back).box.input_value() == ""
    with client_of(shared, "eve") as eve:
        assert "canary" not in eve.get("/page/notebook/draft").text
        assert eve.get("/page/chats").headers["Cache-Control"] == "no-store"
    complaints[:] = [complaint for complaint in complaints if "401" not in complaint]


def press(page, fields):
    """A button that the page does not offer."""
    submit = "(list, detail) => list.dispatchEvent(new CustomEvent('gramarye:submit', {detail, bubbles: true}))"
    with page.expect_response("**/gradio_api/run/*"):
        page.locator("#chat-list").evaluate(submit, fields)


def test_a_guest_has_a_limit_a_cache_and_files_of_their_own(shared):
    (shared.data / "presets").mkdir(exist_ok=True)
    (shared.data / "presets/canary.yaml").write_text("top_k: 1")
    body, endless = {"prompt": script("private words"), "temperature": 0}, {"prompt": ENDLESS, "max_tokens": 900}
    with client_of(shared, "bob") as bob, client_of(shared, "ann") as ann:
        replies = [client.post("/v1/completions", json=body).json() for client in (ann, ann, bob)]
        assert [bool(r["usage"]["prompt_tokens_details"]["cached_tokens"] > 20) for r in replies] == [
            False,
            True,
            False,
        ]
        assert text_of(ann.post("/v1/completions", json=body | {"preset": "canary"})) == "private words"
        assert error_of(bob.post("/v1/completions", json=body | {"preset": "canary"}))[0] == 404
        with bob.stream("POST", "/v1/completions", json=endless | {"stream": True, "n": 2}) as running:
            chunks, indexes = sse_chunks(running), set()
            while len(indexes) < 2:
                indexes.add(next(chunks)["choices"][0]["index"])
            refused = bob.post("/v1/completions", json=body)
            assert (error_of(refused), refused.headers["Retry-After"]) == ((429, "rate_limited"), "2")
            assert text_of(ann.post("/v1/completions", json=body)) == "private words"
        wait_until(lambda: bob.post("/v1/completions", json=body).is_success)


def test_a_guest_without_room_is_told_so_and_the_owner_still_saves(visit, shared):
    with client_of(shared, "gus") as gus, client_of(shared, "ann") as ann:
        for client, wanted in ((gus, 413), (ann, 200)):
            draft = {"draft": {"text": "界" * 400_000, "stamp": [1, 1]}, "basis": None}
            assert client.post("/page/notebook/draft", json=draft).status_code == wanted
    folder = UserData(shared.data).of("user:gus").prompts
    folder.mkdir(parents=True)
    (folder / "large.txt").write_bytes(b"x" * 2**20)
    with client_of(shared, "gus") as gus:
        assert "1 MiB that you may store" in gus.post("/page/notebook/draft", json=draft).text  # It counts again.
    page = log_in(visit(shared, is_locked=True), "gus")
    page.box.fill("x" * 70_000)
    click(page.page, "Send")
    expect(page.problem).to_contain_text("extractions, or ask the server's owner.")
    remove_named(folder / "large.txt")
    page.send(script("There is room again."))


def test_a_guest_without_room_can_read_and_delete_with_a_refused_message_in_the_box(visit, shared):
    chat = log_in(visit(shared, is_locked=True), "ida")
    page, refused = chat.page, "x" * 70_000
    chat.send(script("First"))
    click(page, "New chat")
    expect(chat.messages).to_have_count(0)
    chat.send(script("Second"))
    folder = UserData(shared.data).of("user:ida").prompts
    folder.mkdir(parents=True)
    (folder / "large.txt").write_bytes(b"x" * 2**20)
    with client_of(shared, "ida") as ida:  # A refusal makes it count again.
        draft = {"draft": {"text": "界" * 400_000, "stamp": [1, 1]}, "basis": None}
        assert ida.post("/page/notebook/draft", json=draft).status_code == 413
    chat.submit(refused)
    expect(chat.problem).to_contain_text("extractions, or ask the server's owner.")

    chat.rows.last.locator(".title").click()
    expect(chat.reply).to_have_text("First")
    chat.rows.last.hover()
    chat.rows.last.locator("summary").click()
    click(chat.rows.last, "Delete")
    expect(chat.rows).to_have_count(1)
    click(page, "Recently deleted")
    click(page.locator("#chat-list"), "Delete for good")
    answer(page)
    expect(page.locator("#chat-list")).to_contain_text("There is nothing here")
    expect(chat.box).to_have_value(refused)


def test_removing_a_user_cancels_their_extraction(shared):
    login = {"name": "joe", "password": "secret-of-joe"}
    with client_of(shared, "ann") as ann, client_of(shared, "ann") as joe:
        ann.post("/page/users/add", json=login).raise_for_status()
        joe.auth = tuple(login.values())
        window = Window(SimpleNamespace(http=joe))
        slow = script('{"city": "' + "la " * 99 + '"}', delay=0.1)
        window.upload("upload", "slow.jsonl", [{"text": slow}] * 200)
        window.set_fields(FieldRow("city"))
        window.click("start")
        wait_until(lambda: "of 200" in window.shown("progress"))
        assert "Cancel" in window.shown("actions")
        user = next(user for user, name in read_names(UserData(shared.data)).items() if name == "joe")
        ann.post("/page/users/remove", json={"user": user}).raise_for_status()
        ann.post("/page/users/add", json=login | {"leftover": user}).raise_for_status()
        assert "Cancel" not in window.shown("actions")
        assert "Resume" in window.shown("actions")


def test_only_the_owner_is_shown_paths(shared):
    folder, routes = str(shared.model.parent), ("/health", "/v1/models", "/v1/models/x", "/v1/internal/model/info")
    key = {"x-api-key": re.search(r"API key: (\S+)", shared.direct.log.read_text())[1]}
    with client_of(shared, "bob") as bob, client_of(shared, "ann") as ann:
        for name, client in (("ann", ann), ("bob", bob)):  # /health takes no password.
            client.post("/login", data={"username": name, "password": PASSWORDS[name]})
        for route in (*routes, "/page/status"):
            assert [folder in client.get(route).text for client in (ann, bob)] == [True, False], route
        for route in ("/", "/config", "/gradio_api/info", "/metrics", "/openapi.json"):
            assert str(shared.data.parent.parent) not in bob.get(route).text, route
        [name] = [model["id"] for model in bob.get("/v1/models").json()["data"]]
        assert bob.post("/v1/completions", json={"prompt": script("a"), "model": name}).json()["model"] == name
        assert name == shared.model.name

        failing = {"prompt": script("a", clock=f"{folder}/missing/weights.bin")}
        for client, shown in ((ann, f"'{folder}/missing/weights.bin'"), (bob, "'weights.bin'")):
            assert shown in client.post("/v1/completions", json=failing).json()["error"]["message"]
        assert text_of(bob.post("/v1/completions", json={"prompt": script(f"{folder}/a"), "max_tokens": 200})) == (
            f"{folder}/a"
        )
    assert all(folder not in shared.direct.http.get(route, headers=key).text for route in routes)
    assert error_of(shared.direct.http.get("/page/extract/progress", headers=key)) == (403, "forbidden")


def test_the_server_fetches_no_address_that_a_guest_names(shared):
    with reverse_proxy(shared.direct.url) as port, client_of(shared, "bob") as bob:
        url = f"http://127.0.0.1:{port}/v1/bait"
        picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        answers = [
            bob.post("/v1/chat/completions", json={"messages": picture}),
            bob.post("/v1/completions", json={"prompt": "x", "json_schema": {"$ref": url}}),
            bob.post("/v1/internal/model/load", json={"model_name": url}),
            *(bob.get(f"/gradio_api/{route}={url}") for route in ("file", "proxy")),
        ]
        assert [answer.status_code for answer in answers] == [400, 400, 403, 403, 403]
        file = {"path": url, "url": url, "meta": {"_type": "gradio.FileData"}}
        for handler in bob.get("/config").json()["dependencies"][:8]:
            call = {"data": [file] * len(handler["inputs"]), "fn_index": handler["id"], "session_hash": "bobs"}
            assert error_of(bob.post("/gradio_api/run/predict", json=call)) == (403, "forbidden")
    assert "GET /v1/bait" not in shared.direct.log.read_text()


def test_an_allowed_page_may_use_a_key_but_not_the_login(shared):
    with httpx.Client(base_url=shared.direct.url, trust_env=False) as client:
        assert client.post("/login", data={"username": "ann", "password": PASSWORDS["ann"]}).json() == {"success": True}
        assert client.get("/v1/models").status_code == 200
        foreign = {"Origin": "https://app.test"}
        assert client.get("/v1/models", headers=foreign).status_code == 401
        allowed = client.get("/v1/models", headers=foreign, auth=("bob", PASSWORDS["bob"]))
        assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (200, "https://app.test")
        assert client.get("/config", headers=foreign).status_code == 403
        asking = {"Origin": "https://evil.test", "Access-Control-Request-Method": "POST"}
        assert "Access-Control-Allow-Origin" not in client.options("/gradio_api/queue/join", headers=asking).headers
        assert "/llm/docs/static/" in client.get("/docs").text
        assert client.get("/docs/static/swagger-ui.css").status_code == 200
        wrong = [{"username": "mallory", "password": f"secret-of-{number}"} for number in range(FREE_ATTEMPTS + 1)]
        statuses = [client.post("/login", data=fields).status_code for fields in wrong]
        assert statuses == [401] * FREE_ATTEMPTS + [429]
