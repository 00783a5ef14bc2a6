"""Users and keys that are changed while the server runs, and what a restart makes of them."""

import asyncio
import base64
import os
from types import SimpleNamespace

import pytest
from argon2 import PasswordHasher
from starlette.requests import HTTPConnection

from loaders.registry import Registry
from modules.api import account_editor, accounts
from modules.api.account_editor import AccountEditor
from modules.api.accounts import FREE_ATTEMPTS
from modules.cli.application import access_policy
from modules.cli.flags import parse_arguments
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.users import OWNER
from modules.store.paths import UserData
from modules.webui.markup import render

pytestmark = pytest.mark.anyio


class Started:
    """The accounts of one start of the server."""

    def __init__(self, folder, *arguments):
        flags = parse_arguments(["--user-data-dir", str(folder), *map(str, arguments)], Registry())
        policy, lines = access_policy(flags, "127.0.0.1")
        self.accounts, self.log_in = policy.accounts, policy.accounts.log_in
        self.printed = dict(line.split(": ") for line in lines)
        self.stopped, self.erased = asyncio.Queue(), asyncio.Queue()
        self.editor = AccountEditor(self.accounts, UserData(folder), self.stopped.put, self.erased.put)

    async def who(self, **headers):
        scope = {"type": "http", "headers": [(name.encode(), value.encode()) for name, value in headers.items()]}
        return await self.accounts.identify(HTTPConnection(scope), may_use_cookie=True)

    def cookie_of(self, identity):
        return f"{self.accounts.cookie_name}={self.accounts.cookie_for(identity)}"


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(accounts, "_REFUSAL_SECONDS", 0)
    monkeypatch.setattr(accounts, "_HASHER", PasswordHasher(time_cost=1, memory_cost=8, parallelism=1))
    return lambda *arguments: Started(tmp_path, *arguments)


@pytest.fixture
async def server(start):
    """Ann has turned the login on, and added Bob."""
    server = start()
    await server.editor.create_owner("ann", "anns-secret", "")
    await server.editor.add_user("bob", "bobs-secret")
    server.bob = await server.log_in("bob", "bobs-secret")
    return server


def refused(cause):
    return pytest.raises(GramaryeError, match=cause)


async def test_the_first_account_is_the_owners_and_lasts(start):
    server = start()
    with refused("your own account first"):
        await server.editor.add_user("bob", "bobs-secret")
    with refused("needs no key"):
        await server.editor.add_key("laptop")
    assert (await server.who()).user == OWNER
    ann = await server.editor.create_owner(" ann ", "anns-secret", "")
    assert (ann.user, ann.name, ann.is_owner, await server.who()) == (OWNER, "ann", True, None)
    with refused("has an account already"):
        await server.editor.create_owner("eve", "eves-secret", "")
    for change in (server.editor.remove_user(OWNER), server.editor.reset_password(OWNER, "no-question")):
        with refused("the owner's account"):
            await change
    for flags in ((), ("--listen",), ("--share",), ("--nowebui",)):
        restarted = start(*flags)
        assert (list(restarted.printed), await restarted.who()) == (["API key", "Admin key"], None)
        assert await restarted.who(cookie=server.cookie_of(ann)) == await restarted.log_in("ann", "anns-secret") == ann


async def test_a_printed_password_gives_way_to_a_lasting_one(start):
    server = start("--listen")
    cookie = server.cookie_of(await server.log_in("owner", server.printed["Password"]))
    with refused("create your account"):
        await server.editor.change_password(OWNER, "anns-secret", server.printed["Password"])
    with refused("current password is wrong"):
        await server.editor.create_owner("owner", "anns-secret", "a guess")
    await server.editor.create_owner("owner", "anns-secret", server.printed["Password"])
    assert await server.who(cookie=cookie) is None
    with refused("is wrong"):
        await server.log_in("owner", server.printed["Password"])
    assert (await start("--listen").log_in("owner", "anns-secret")).user == OWNER


async def test_only_hashes_are_stored_and_they_work_after_a_restart(server, start, tmp_path, caplog):
    caplog.set_level("INFO")
    key = await server.editor.add_key("laptop")
    await server.editor.reset_password(server.bob.user, "pä:ss, wörd")
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir()) + caplog.text.encode()
    assert not any(secret.encode() in written for secret in ("anns-secret", "wörd", key[3:]))
    assert written.count(b"$argon2id$") == 2
    assert os.name == "nt" or (tmp_path / "logins.json").stat().st_mode & 0o077 == 0
    restarted = start()
    assert list(restarted.printed) == ["Admin key"]
    assert not (await restarted.who(authorization=f"Bearer {key}")).is_owner
    assert (
        await restarted.who(authorization=f"Basic {base64.b64encode('bob:pä:ss, wörd'.encode()).decode()}")
        == server.bob
    )


async def test_a_new_password_ends_that_users_logins_alone(server):
    ann = await server.log_in("ann", "anns-secret")
    cookies = [server.cookie_of(each) for each in (ann, server.bob)]
    revocations = [server.accounts.revocation(each) for each in (ann, server.bob)]
    with refused("current password is wrong"):
        await server.editor.change_password(server.bob.user, "next-secret", "next-secret")
    await server.editor.change_password(server.bob.user, "next-secret", "bobs-secret")
    assert [await server.who(cookie=cookie) for cookie in cookies] == [ann, None]
    assert [each.is_set() for each in revocations] == [False, True]
    with refused("is wrong"):
        await server.log_in("bob", "bobs-secret")
    assert await server.log_in("bob", "next-secret", is_known_browser=True) == server.bob
    assert not server.accounts.revocation(server.bob).is_set()


async def test_the_admin_key_replaces_a_forgotten_password(server, start):
    restarted = start()
    ann = await restarted.log_in("ann", restarted.printed["Admin key"])
    await restarted.editor.change_password(ann.user, "remembered", restarted.printed["Admin key"])
    assert (await start().log_in("ann", "remembered")).is_owner


async def test_a_removed_users_data_goes_only_to_whom_the_owner_chooses(server, start):
    cookie = server.cookie_of(server.bob)
    await server.editor.remove_user(server.bob.user)
    assert (server.stopped.get_nowait(), server.erased.empty()) == (server.bob.user, True)
    await server.editor.add_user("bob", "bobs-secret")
    second = await server.log_in("bob", "bobs-secret")
    assert await server.who(cookie=cookie) is None
    await server.editor.remove_user(second.user)
    third = await start("--gradio-auth", "ann:x,bob:x").log_in("bob", "x")
    assert len({server.bob.user, second.user, third.user}) == 3

    with refused("an earlier bob are still here"):
        await server.editor.add_user("bob", "bobs-secret")
    await server.editor.add_user("robert", "robs-secret", server.bob.user)
    assert (await server.log_in("robert", "robs-secret")).user == server.bob.user
    for user in (OWNER, server.bob.user, "user:../nobody"):
        for change in (server.editor.erase_leftover(user), server.editor.add_user("eve", "eves-secret", user)):
            with refused("no longer without an account"):
                await change
    await server.editor.erase_leftover(second.user)
    assert (server.erased.get_nowait(), server.erased.empty()) == (second.user, True)
    assert (await server.editor.listed()).leftovers == {third.user: "bob"}


async def test_accounts_from_the_flags_and_the_file_stay_as_they_are_given(server, start, tmp_path, caplog):
    (tmp_path / "accounts.txt").write_text("bob:from-the-file\n")
    flagged = start("--gradio-auth", "zed:x", "--gradio-auth-path", tmp_path / "accounts.txt")
    listed = [(each.identity.name, each.source) for each in (await flagged.editor.listed()).accounts]
    assert listed == [("zed", "flag"), ("ann", "page"), ("bob", "file")]
    assert "ann is a guest for now" in caplog.text
    assert (await flagged.log_in("bob", "from-the-file")).user == server.bob.user
    with refused("is wrong"):
        await flagged.log_in("bob", "bobs-secret")
    with refused("set in --gradio-auth"):
        await flagged.editor.change_password("user:zed", "next-secret", "x")
    with refused("set in the accounts file"):
        await flagged.editor.remove_user(server.bob.user)
    assert (await start().log_in("ann", "anns-secret")).is_owner


@pytest.mark.parametrize(
    ("flags", "user", "shown", "absent"),
    [
        ("--listen", OWNER, ["Printed password", "set anew at each start", "valid until it stops"], "Add user"),
        ("--gradio-auth a:x --api-key k-1", OWNER, ["set by --gradio-auth", "Set by --api-key", "Add user"], "Remove"),
        ("--gradio-auth a:x,b:x", "user:b", ["only its owner can change it", "Log out b"], "--gradio-auth"),
    ],
)
async def test_the_dialog_says_where_an_account_is_set(start, flags, user, shown, absent):
    server = start(*flags.split())
    own = server.editor.account_of(user)
    listed = await server.editor.listed() if own.identity.is_owner else None
    html = render("accounts", "dialog", own, listed, server.accounts.given, {}, 8)
    assert [text for text in shown if text not in html] == []
    assert not any(text in html for text in (absent, *server.accounts.given.api_keys, server.accounts.given.admin_key))


async def test_a_guest_from_the_page_never_becomes_the_owner(start):
    await start("--gradio-auth", "ann:x").editor.add_user("bob", "bobs-secret")
    server = start()
    assert await server.who() is None
    assert not (await server.log_in("bob", "bobs-secret")).is_owner
    assert (await server.log_in("owner", server.printed["Password"])).user == OWNER
    with refused("another user's name"):
        await server.editor.create_owner("bob", "anns-secret", server.printed["Password"])


async def test_no_auth_manages_nothing(server, start, tmp_path):
    before, editor = (tmp_path / "logins.json").read_bytes(), (opened := start("--no-auth")).editor
    for change in (
        editor.create_owner("eve", "eves-secret", ""),
        editor.change_password(OWNER, "eves-secret", ""),
        editor.add_user("eve", "eves-secret"),
        editor.reset_password(server.bob.user, "eves-secret"),
        editor.remove_user(server.bob.user),
        editor.erase_leftover(server.bob.user),
        editor.add_key("mine"),
        editor.remove_key("mine"),
        editor.listed(),
    ):
        with refused("--no-auth"):
            await change
    assert ((await opened.who()).user, (tmp_path / "logins.json").read_bytes()) == (OWNER, before)


async def test_a_password_is_hashed_once_and_parallel_guesses_are_counted(server, start, monkeypatch):
    hashed = []

    def verify(password_hash, password):
        hashed.append(password)
        PasswordHasher().verify(password_hash, password)

    restarted = start()
    monkeypatch.setattr(accounts, "_HASHER", SimpleNamespace(verify=verify))
    attempts = [restarted.log_in("bob", password) for password in ["an old one"] * 20 + ["bobs-secret"] * 20]
    assert (await asyncio.gather(*attempts, return_exceptions=True)).count(server.bob) == 20
    assert hashed == ["an old one", "bobs-secret"]
    errors = await asyncio.gather(*(restarted.log_in("ann", str(n)) for n in range(30)), return_exceptions=True)
    assert [error.code for error in errors].count(ErrorCode.UNAUTHORIZED) == FREE_ATTEMPTS == len(hashed) - 2


async def test_a_login_that_is_being_checked_does_not_outlast_its_account(server, start):
    restarted = start()
    async with restarted.accounts.by_name["bob"].lock:
        attempt = asyncio.create_task(restarted.log_in("bob", "bobs-secret"))
        await restarted.editor.remove_user(server.bob.user)
    with refused("is wrong"):
        await attempt


async def test_bad_input_is_refused_and_changes_nothing(server, tmp_path, monkeypatch):
    await server.editor.add_key("laptop")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for names, cause in (
        (["", " \u200d", "a" * 101, "a\nb", "ann\u202e", "a\0"], "1 to 100 characters"),
        (["a:b", "bob, removed"], "colon or a comma"),
        (["bob", " BOB ", "Ann", "owner"], "is taken"),
    ):
        for name in names:
            with refused(cause):
                await server.editor.add_user(name, "eves-secret")
    for password in ("", "7 chars", " " * 9, "a" * 1001):
        with refused("8 to 1,000 characters"):
            await server.editor.add_user("eve", password)
    for label, cause in (("", "A label has 1 to 100"), ("laptop ", "already")):
        with refused(cause):
            await server.editor.add_key(label)
    monkeypatch.setattr(account_editor, "MAX_USERS", 2)
    monkeypatch.setattr(account_editor, "MAX_KEYS", 1)
    for change in (server.editor.add_user("eve", "eves-secret"), server.editor.add_key("phone")):
        with refused("Remove one first"):
            await change
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_two_servers_on_one_folder_keep_each_others_changes(server, start):
    other = start()
    await server.editor.remove_user(server.bob.user)
    await asyncio.gather(other.editor.add_user("cy", "cys-secret"), other.editor.add_user("di", "dis-secret"))
    assert list(start().accounts.by_name) == ["ann", "cy", "di"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("{", ""), ("password_hashes", "passwords"), ('"format": 1', '"format": 2'), ("$argon2id", ""), ("user:bob", "x")],
)
async def test_a_damaged_file_never_starts_an_open_server(server, start, tmp_path, old, new):
    (path := tmp_path / "logins.json").write_text(path.read_text().replace(old, new))
    with refused(r"logins\.json cannot be used: .* or delete it"):
        start()
    path.unlink()
    assert (await start().who()).user == OWNER


@pytest.mark.skipif(os.name == "nt", reason="A link needs special rights there.")
async def test_a_link_to_a_missing_file_never_starts_an_open_server(start, tmp_path):
    (tmp_path / "logins.json").symlink_to(tmp_path / "unmounted" / "logins.json")
    with refused(r"logins\.json cannot be used"):
        start()


async def test_a_damaged_hash_admits_nobody_and_can_be_replaced(server, start, tmp_path):
    (path := tmp_path / "logins.json").write_text(path.read_text().replace("m=8,", "m=0,"))
    restarted = start()
    with refused("stored password is damaged"):
        await restarted.log_in("bob", "bobs-secret")
    await restarted.editor.change_password(OWNER, "anns-second", restarted.printed["Admin key"])
    await restarted.editor.reset_password(server.bob.user, "bobs-second")
    assert await restarted.log_in("bob", "bobs-second") == server.bob
