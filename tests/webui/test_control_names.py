"""Messages name only the controls that their reader has. The last tests read every message in the source."""

import ast
import functools
import re

import pytest

from modules.contracts.users import OWNER, Identity
from modules.serving.request_context import redact, showing_to
from modules.webui.control_names import CONTROLS, JOB_CONTROLS, with_control_names, with_job_control_names
from modules.webui.markup import notice
from tests.support.server import ROOT

GUEST = Identity("user:bob", "bob")
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*"
OWNERS_ALONE = rf"{FLAG}|(Models|Train|Extensions|Users) tab|start\.py|pip install"
# What a guest's request runs. An error of loading is in `models` or `loaders`, and reaches a guest only second-hand.
GUESTS_CODE = ("api", "conversation", "engine", "grammar", "sampling", "serving", "store", "contracts")
EXTRACTION_CODE = ("extraction", "webui/extract")
# The owner sets these at the start, and the page has no control for them.
WITHOUT_CONTROL = {
    *("--verbose", "--stall-timeout", "--trust-remote-code", "--max-queue", "--max-user-queue", "--guest-quota"),
    *("--embedding-model", "--model", "--model-dir", "--allowed-hosts", "--install", "--upgrade"),
    *("--replicas", "--ray-address", "--ray-timeout", "--gpus-per-replica", "--cpus-per-replica", "--head"),
    *("--merge", "--out", "--force"),
}


@pytest.mark.parametrize(
    ("message", "for_guest", "on_owners_page"),
    [
        (
            "No model is loaded. Choose one in the Models tab, or start the server with --model.",
            "No model is loaded. Ask the server's owner.",
            "No model is loaded. Choose one in the Models tab.",
        ),
        (
            "It is full. Shorten the request, lower max_tokens or raise --ctx-size.",
            "It is full. Shorten the request, lower max_tokens or ask the server's owner.",
            "It is full. Shorten the request, lower max_tokens or raise {ctx} in the Models tab.",
        ),
        (
            "It died. Try again; if it keeps happening, lower --ctx-size or add --cache-type q8, and use --verbose.",
            "It died. Try again; if it keeps happening, ask the server's owner.",
            "It died. Try again; if it keeps happening, lower {ctx} or set {cache} to q8 in the Models tab, and use "
            "--verbose.",
        ),
        (
            "It cannot see. Leave them out, or load a vision model, such as a/b. The Models tab marks those.",
            "It cannot see. Leave them out, or ask the server's owner.",
            None,
        ),
        (
            "--ctx-size is lowered to 2,048, the most that it takes.",
            "“ctx-size” is lowered to 2,048, the most that it takes.",
            "{ctx} (in the Models tab) is lowered to 2,048, the most that it takes.",
        ),
        (
            "It is PEFT. Use a converted copy, made in the Models tab or with: python3 scripts/start.py convert a.b",
            "It is PEFT. Ask the server's owner.",
            "It is PEFT. Use a converted copy, made in the Models tab.",
        ),
        ("This server does not answer to a.test. Add that name with --allowed-hosts.", None, None),
        ("b is not loaded. Name another, or ask the server's owner to load it.", None, None),
        ("'Load a --ctx-size' and \"--dtype\" are not in {ctx_size}, /a/ctx_size or --parallel.csv.", None, None),
        ("Line 1: a rule is missing.\n    root ::= --ctx-size | load the x\n             ^", None, None),
    ],
)
def test_advice_is_fitted_to_its_reader(message, for_guest, on_owners_page):
    labels = {"ctx": CONTROLS["--ctx-size"].words, "cache": CONTROLS["--cache-type"].words}
    with showing_to(GUEST):
        assert redact(message) == with_control_names(message) == (for_guest or message)
    with showing_to(Identity(OWNER)):
        assert redact(message) == message
        assert with_control_names(message) == (on_owners_page.format(**labels) if on_owners_page else message)


def test_a_guest_is_sent_to_the_controls_that_the_page_gives_them():
    with showing_to(GUEST):
        assert "raise “context_limit” in the Parameters tab." in notice("Too long. Cut it, or raise truncation_length.")
        message = "The sheet '--sheet' isn't right: set --quotes none, or raise max_tokens."
        shown = (
            "The sheet '--sheet' isn't right: set “Quoted cells” to none, or raise “Tokens for each row” under More."
        )
        assert with_job_control_names(message) == shown
        assert shown.replace("'", "&#39;") in notice(shown)


def test_only_the_owner_is_told_how_to_load_a_model(start_server):
    server = start_server("--nowebui", "--api-key", "guest-key", "--admin-key", "owner-key")

    def refusal(key):
        answer = server.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-api-key": key})
        return answer.json()["error"]["message"]

    assert refusal("guest-key") == "No model is loaded. Ask the server's owner."
    assert "--model" in refusal("owner-key")


@functools.cache
def messages_in(*folders):
    """Every text of several words, with X for each value in it."""
    found = []
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        nodes = list(ast.walk(ast.parse(source))) if re.search(r"--[a-z]| tab\b|start\.py|pip ", source) else []
        skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in nodes:
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            text = "".join(str(part.value) if isinstance(part, ast.Constant) else "X" for part in parts)
            if node not in skipped and text.count(" ") > 1 and re.search(OWNERS_ALONE, text):
                found.append((path.relative_to(ROOT).as_posix(), text))
    return found


def in_modules(*packages):
    return messages_in(*(f"modules/{package}" for package in packages))


def test_no_message_sends_a_guest_to_a_flag_or_an_owners_tab():
    """If this fails, put the cause first, and then the advice as an order: "It is full. Wait, or raise --limit."."""
    exempt = (
        *("modules/api/access.py", "modules/api/defaults.py", "modules/serving/network.py"),  # For setting it up.
        "modules/api/account_editor.py",  # It names --no-auth, under which there are no guests.
        "modules/serving/cluster/deployment.py",  # Its errors end the start.
        *("modules/serving/advice.py", "modules/serving/request_context.py"),  # Patterns, and the log.
    )
    with showing_to(GUEST):
        shown = [(path, redact(f"It failed. {text}")) for path, text in in_modules(*GUESTS_CODE)]
        shown += [(path, with_job_control_names(f"It failed. {text}")) for path, text in in_modules(*EXTRACTION_CODE)]
        shown += [(path, with_control_names(f"It failed. {text}")) for path, text in messages_in("extensions")]
        of_loading = [(path, redact(f"It failed. {text}")) for path, text in messages_in("modules/models", "loaders")]
    assert len(shown) > 50
    described_flag = r"“[a-z]+(-[a-z]+)*”"
    offenders = [each for each in shown if re.search(f"{OWNERS_ALONE}|{described_flag}", each[1])]
    offenders += [each for each in of_loading if re.search(OWNERS_ALONE, each[1])]
    assert [(path, text) for path, text in offenders if path not in exempt] == []


def test_the_page_names_a_flag_only_where_it_has_no_control():
    """If this fails, add the flag to control_names.py, or else to WITHOUT_CONTROL."""
    general = messages_in("modules/models", "modules/plugins", "loaders", "extensions")
    general = [*general, *in_modules(*GUESTS_CODE[1:])]
    shown = [(path, with_control_names(text)) for path, text in general]
    shown += [(path, with_job_control_names(text)) for path, text in in_modules(*EXTRACTION_CODE, "training")]
    assert [(path, text) for path, text in shown if set(re.findall(FLAG, text)) - WITHOUT_CONTROL] == []
    assert not WITHOUT_CONTROL & JOB_CONTROLS.keys()
