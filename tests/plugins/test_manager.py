"""Finding, switching and configuring extensions, with no model."""

import asyncio
import json
import os
import subprocess
import sys

import httpx
import pytest

from modules.contracts.errors import GramaryeError
from modules.plugins import hooks
from modules.plugins.discovery import BUNDLED_EXTENSIONS
from modules.plugins.hook_run import HookRun
from tests.support.extensions import application_in, extensions_in, write_extension
from tests.support.server import ROOT

pytestmark = pytest.mark.anyio

SETTINGS = """
from modules.contracts.extensions import Setting
params = {"count": 1, "rate": 0, "mood": "calm", "words": [], "loud": False, "own": object()}
SETTINGS = {"count": Setting("Count", limits=(0, 9)), "mood": Setting("Mood", choices=("calm", "wild"))}
def setup():
    global at_setup
    at_setup = dict(params)
"""


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("import no_such_thing", "at import (script.py, line 1). ModuleNotFoundError"),
        ("def broken(:", "SyntaxError"),
        ("import sys; sys.exit(1)", "SystemExit"),
        ("from modules import ui_chat", "docs/hooks.md lists them"),
        ("from modules.models import unload_model", "docs/hooks.md lists them"),
        ("from modules import models", "docs/hooks.md lists them"),
        ("import modules.models\ndef setup(): modules.models.unload_model()", "docs/hooks.md lists them"),
        ("from modules import shared; shared.model", "modules.shared.model does not exist"),
        ("from modules.utils import gradio; gradio('history')", "shared.gradio"),
        ("HOOK_API = 2", "needs version 2"),
        ("def setup(): 1 / 0", "in setup() (script.py, line 1). ZeroDivisionError"),
        ("def lifespan(context): raise OSError('busy')", "in lifespan()"),
        ("import asyncio\nasync def setup(): raise asyncio.CancelledError", "was cancelled"),
        ("def custom_css(): return 5", "int where str belongs"),
        (
            "from modules.contracts.extensions import *\n"
            "def routes(): return [Route('/x', print, permission=Permission.PUBLIC)]",
            "must be for Permission.USER",
        ),
    ],
)
async def test_one_that_cannot_start_is_named_and_the_rest_go_on(tmp_path, script, words):
    write_extension(tmp_path, "bad", script)
    async with extensions_in(tmp_path, "bad", "absent", "template") as extensions:
        assert [extension.name for extension in extensions.running] == ["template"]
        assert words in extensions.named("bad").problem
        assert "not found" in extensions.named("absent").problem


async def test_the_users_folder_wins_siblings_import_and_a_package_is_found(tmp_path, monkeypatch):
    write_extension(tmp_path, "template", "from extensions.template.other import WHO", other="WHO = 'mine'")
    write_extension(tmp_path, "two-words", "from . import other", other="")
    (info := tmp_path / "site" / "packed-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: packed\nVersion: 1\nSummary: From pip.\n")
    (info / "entry_points.txt").write_text("[gramarye.extensions]\npacked = packed_hooks\n")
    (tmp_path / "site" / "packed_hooks.py").write_text("def grammars(): return {'bit': 'root ::= [01]'}")
    monkeypatch.syspath_prepend(tmp_path / "site")
    async with extensions_in(tmp_path, "packed", "two-words", "template") as extensions:
        assert [extension.name for extension in extensions.running] == ["packed", "two-words", "template"]
        assert extensions.named("template").module.WHO == "mine"
        assert extensions.named("packed").source.description == "From pip."
        assert list(extensions.grammars()) == ["packed/bit"]


async def test_choices_outlive_a_restart_and_bad_values_change_nothing(tmp_path):
    write_extension(tmp_path, "probe", SETTINGS)
    async with extensions_in(tmp_path, "template") as extensions:
        await extensions.switch("probe", True)
        await extensions.configure("probe", {"count": "3", "rate": "0.5", "words": '["a"]', "loud": True})
        refused = [{"count": "10"}, {"count": "1.5"}, {"rate": "nan"}, {"mood": "x"}, {"words": "{"}, {"words": "{}"}]
        for values in (*refused, {"loud": "yes"}, {"own": 1}, {"words": "[" * 10**5}, {"mood": "x" * 10**6}):
            with pytest.raises(GramaryeError, match=r"must be|no setting"):
                await extensions.configure("probe", {"rate": "7", **values})
    async with extensions_in(tmp_path) as extensions:
        [probe] = extensions.running
        wanted = {"count": 3, "rate": 0.5, "words": ["a"], "loud": True, "mood": "calm"}
        assert wanted.items() <= probe.module.at_setup.items()
        await extensions.switch("probe", False)
    assert json.loads((tmp_path / "extensions.json").read_text())["enabled"] == []


async def test_a_damaged_file_of_choices_is_reported_and_kept(tmp_path):
    (tmp_path / "extensions.json").write_text("[oops")
    async with extensions_in(tmp_path, "template") as extensions:
        assert "Correct or move it" in extensions.problem
        with pytest.raises(GramaryeError, match=r"extensions\.json"):
            await extensions.switch("long_replies", True)
        assert [extension.name for extension in extensions.running] == ["template"]
    assert (tmp_path / "extensions.json").read_text() == "[oops"


async def test_a_corrected_script_is_imported_anew_and_its_lifespan_follows_the_switch(tmp_path):
    folder = write_extension(tmp_path, "probe", "raise ValueError")
    async with extensions_in(tmp_path, "probe") as extensions:
        script = """
        import contextlib
        params, log = {"n": 1}, []
        def setup(): log.append("setup")
        @contextlib.asynccontextmanager
        async def lifespan(context):
            log.append(params["n"])
            yield "connection"
            log.append("closed")
        def chat_tools(context):
            log.append(context.resource)
            return []
        """
        write_extension(tmp_path, "probe", script)
        os.utime(folder / "script.py", (0, 0))
        await extensions.switch("probe", True)
        await extensions.configure("probe", {"n": 2})
        await extensions.switch("probe", False)
        await extensions.switch("probe", True)
        assert await HookRun(extensions, "owner").tools() == []
    log = extensions.named("probe").module.log
    assert log == ["setup", 1, "closed", 2, "closed", 2, "connection", "closed"]


async def test_a_hook_that_blocks_holds_up_nothing_and_is_given_up(tmp_path, monkeypatch):
    write_extension(tmp_path, "slow", "import threading\ngate = threading.Event()\ndef chat_tools(): gate.wait()")
    async with extensions_in(tmp_path, "slow") as extensions:
        monkeypatch.setattr(hooks, "MAX_HOOK_SECONDS", 0.05)
        run = HookRun(extensions, "owner")
        assert await asyncio.gather(run.tools(), run.tools()) == [[], []]
        assert "slow was switched off. It failed in chat_tools(). It had not answered" in run.take_warnings()[0]
        extensions.named("slow").module.gate.set()


async def test_routes_have_their_permission_on_every_port_and_end_with_the_extension(tmp_path):
    script = """
    from modules.contracts.extensions import Route
    from modules.contracts.users import Permission
    async def double(request, identity):
        return [identity.name, request.path_params["n"] * (await request.json())["by"]]
    def routes():
        return [Route("/times/{n:int}", double, ("POST",), Permission.USER), Route("/secret", lambda: "s")]
    """
    write_extension(tmp_path, "probe", script)
    flags = ("--nowebui", "--gradio-auth", "ann:one,bob:two", "--subpath", "llm", "--extensions", "probe")
    async with application_in(tmp_path, *flags) as application:

        async def ask(app, who, path, body=None):
            transport, address = httpx.ASGITransport(app, False), f"http://localhost/llm/extensions/probe{path}"
            async with httpx.AsyncClient(transport=transport, auth=who) as client:
                return await client.request("GET" if body is None else "POST", address, json=body)

        apps, ann, bob = (application.main, application.new_api()), ("ann", "one"), ("bob", "two")
        for app in apps:
            assert [(await ask(app, who, "/secret")).status_code for who in (None, bob, ann)] == [401, 403, 200]
            assert "probe could not answer" in (await ask(app, bob, "/times/4", {})).json()["error"]["message"]
            assert (await ask(app, bob, "/times/4", {"by": 2})).json() == ["bob", 8]
            assert "Use POST" in (await ask(app, bob, "/times/4")).text
        await application.services.extensions.switch("probe", False)
        assert [(await ask(app, ann, "/secret")).status_code for app in apps] == [404, 404]


async def test_a_loader_from_an_extension_runs_in_the_worker_whose_crash_names_the_hooks(tmp_path, scripted_model):
    script = """
    from dataclasses import replace
    from tests.support.scripted_loader import SPEC, ScriptedLoader as Mine
    def loaders(): return [replace(SPEC, name="mine", factory="extensions.probe.script:Mine")]
    def logits_hook(context):
        return (lambda scores, ids: __import__("os")._exit(9)) if context.state["seed"] == 9 else None
    """
    write_extension(tmp_path, "probe", script)
    async with application_in(tmp_path, "--nowebui", "--extensions", "probe") as application:
        transport = httpx.ASGITransport(application.main)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            loaded = await client.post("/v1/internal/model/load", json={"model_name": str(scripted_model)})
            assert loaded.status_code == 200, loaded.text
            reply = await client.post("/v1/completions", json={"prompt": '{"say": "hello"}\n'})
            crashed = await client.post("/v1/completions", json={"prompt": "Hi", "seed": 9})
            assert application.services.extensions.named("probe").status == "on"
            await client.post("/v1/completions", json={"prompt": "Hi", "seed": 9})
            assert "crashed or stalled again" in application.services.extensions.named("probe").problem
        assert reply.json()["choices"][0]["text"] == "hello"
        assert (crashed.status_code, "may be the cause: probe" in crashed.text) == (503, True)
        await application.services.extensions.switch("probe", False)
        assert "mine" not in [spec.name for spec in application.services.host.planner.registry.specs]


@pytest.mark.slow
def test_the_bundled_extensions_import_no_torch():
    names = [path.parent.name for path in BUNDLED_EXTENSIONS.glob("*/script.py")]
    code = "; ".join(["import sys", *(f"import extensions.{name}.script" for name in names)])
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], cwd=ROOT, check=True)
