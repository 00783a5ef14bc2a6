"""What an extension's ui() builds, called as the browser calls it."""

import json

import httpx
import pytest

from modules.contracts.users import Permission
from modules.webui.events import declared_permission
from tests.support.extensions import application_in, commit, write_extension

pytestmark = pytest.mark.anyio

SCRIPTS = {
    "half": """
        def ui():
            with gr.Row():
                box = gr.Textbox(lambda: "x", label="left behind")
                box.change(print, box, api_name="left_behind")
                gr.Slider(no_such_option=1)
        """,
    "stray": """
        params = {"is_tab": True}
        def ui():
            gr.Button("left behind").click(print, gr.Textbox(render=False))
        """,
    "nested": """
        def ui():
            with gr.Blocks():
                gr.Slider(label="left behind", no_such_option=1)
        """,
    "good": """
        params = {"is_tab": True, "level": 1, "api_key": "canary"}
        def ui():
            gr.Textbox(params["api_key"])
            level, choice = gr.Number(lambda: params["level"], label="kept"), gr.Radio(["a"])
            level.change(lambda value, _: params.update(level=1 / value), [level, choice], api_name="set_level")
        """,
}


@pytest.mark.slow
async def test_a_failed_ui_leaves_nothing_and_handlers_are_the_owners_and_contained(tmp_path):
    for name, script in SCRIPTS.items():
        write_extension(tmp_path, name, f"\n        import gradio as gr{script}")
    async with application_in(tmp_path, "--gradio-auth", "ann:one,bob:two", "--extensions", *SCRIPTS) as application:
        extensions, page = application.services.extensions, application.page
        assert [extension.name for extension in extensions.running] == ["good"]
        assert "in ui() (script.py, line 7). TypeError" in extensions.named("half").problem
        assert "not in the page" in extensions.named("stray").problem
        assert "TypeError" in extensions.named("nested").problem
        config = json.dumps(page.get_config_file(), default=str)
        assert "kept" in config
        assert ("canary" in config, extensions.named("good").params["api_key"]) == (False, "canary")
        assert not any(words in config for words in ("left behind", "left_behind", "extension-half", "extension-stray"))
        assert all(declared_permission(function) for function in page.fns.values() if function.fn)
        [kept] = [block for block in page.blocks.values() if getattr(block, "label", None) == "kept"]
        on_load = [declared_permission(function) for function in page.fns.values() if kept in function.outputs]
        assert on_load == [Permission.OWNER]  # A second would be Gradio's own, attached after the guard.
        [function] = [function for function in page.fns.values() if function.api_name == "set_level"]
        assert declared_permission(function) is Permission.OWNER

        async def call(who, *data):
            transport, body = httpx.ASGITransport(application.main), {"data": data, "session_hash": who[0]}
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost", auth=who) as client:
                return await client.post("/gradio_api/run/set_level", json=body)

        assert "Only the server" in (await call(("bob", "two"), 2, "refused before it is read")).text
        assert "good could not do that" in (await call(("ann", "one"), 0, "a")).text
        assert (await call(("ann", "one"), 4, "a")).status_code == 200
        assert json.loads((tmp_path / "extensions.json").read_text())["params"] == {"good": {"level": 0.25}}
        await extensions.switch("good", False)
        assert "good is off" in (await call(("ann", "one"), 5, "a")).text
        assert extensions.named("good").params["level"] == 0.25


async def test_gradios_queue_also_goes_through_the_guard(tmp_path):
    """Fails if Gradio stops calling `Blocks.process_api` for queued events, which is where the guard sits."""
    write_extension(tmp_path, "good", f"\n        import gradio as gr{SCRIPTS['good']}")
    async with application_in(tmp_path, "--gradio-auth", "ann:one,bob:two", "--extensions", "good") as application:
        app, params = application.main, application.services.extensions.named("good").params
        [index] = [index for index, function in application.page.fns.items() if function.api_name == "set_level"]

        async def call_queued(who):
            transport, body = httpx.ASGITransport(app), {"data": [4, "a"], "fn_index": index, "session_hash": who[0]}
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost", auth=who) as client:
                (await client.post("/gradio_api/queue/join", json=body)).raise_for_status()
                return (await client.get("/gradio_api/queue/data", params={"session_hash": who[0]})).text

        async with app.router.lifespan_context(app):
            assert ("Only the server" in await call_queued(("bob", "two")), params["level"]) == (True, 1)
            assert ("Only the server" in await call_queued(("ann", "one")), params["level"]) == (False, 0.25)


@pytest.mark.slow
async def test_without_a_login_the_page_installs_updates_and_removes_nothing(tmp_path):
    repository = commit(tmp_path / "notes", {"script.py": ""})
    async with application_in(tmp_path, "--no-auth") as application:
        await application.services.extensions.installer.install(str(repository), "old")
        commit(repository, {"new.txt": ""})
        transport, values = httpx.ASGITransport(application.main), json.dumps({"url": str(repository)})
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            for action in ("refresh", "install", "update", "remove"):
                body = {"data": [None], "event_data": {"action": action, "name": "old", "values": values}}
                answer = (await client.post("/gradio_api/run/extensions_act", json=body)).text
                assert ("With --no-auth" in answer, "Git URL" in answer, "Remove old" in answer) == (True, False, False)
    files = sorted(path.relative_to(tmp_path / "extensions").as_posix() for path in tmp_path.glob("extensions/*/*"))
    assert files == ["old/.git", "old/script.py"]
