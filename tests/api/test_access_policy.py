"""From flags to who is let in."""

import asyncio
import os

import pytest
from starlette.requests import HTTPConnection

from loaders.registry import Registry
from modules.api.accounts import FREE_ATTEMPTS, LONGEST_WAIT_SECONDS, Throttle
from modules.cli.application import access_policy
from modules.cli.flags import parse_arguments
from modules.cli.serve import check_tls
from modules.contracts.errors import GramaryeError
from modules.contracts.users import OWNER
from modules.store.paths import UserData


@pytest.fixture
def set_up(tmp_path):
    def policy_and_lines(*arguments):
        flags = parse_arguments(["--user-data-dir", str(tmp_path), *map(str, arguments)], Registry())
        check_tls(flags)
        return access_policy(flags, flags.listen_host or ("0.0.0.0" if flags.listen else "127.0.0.1"))

    return policy_and_lines


def who(policy, **headers):
    request = HTTPConnection({"type": "http", "headers": [(k.encode(), v.encode()) for k, v in headers.items()]})
    return asyncio.run(policy.accounts.identify(request, may_use_cookie=True))


def log_in(accounts, name, password, cookies=None):
    return asyncio.run(accounts.log_in(name, password, accounts.is_known_browser(name, cookies or {})))


@pytest.mark.parametrize(
    ("flags", "made_up"),
    [
        ("", ""),
        ("--allowed-hosts localhost --allowed-origins http://localhost:8000", ""),
        ("--listen --no-auth", ""),
        ("--listen", "User name,Password,API key,Admin key"),
        ("--listen-host 192.0.2.1", "User name,Password,API key,Admin key"),
        ("--share", "User name,Password,API key,Admin key"),
        ("--allowed-hosts *.example.com", "User name,Password,API key,Admin key"),
        ("--allowed-origins https://app.test", "User name,Password,API key,Admin key"),
        ("--public-api --nowebui", "API key,Admin key"),
        ("--api-key k", "User name,Password"),
        ("--gradio-auth a:b", "API key,Admin key"),
    ],
)
def test_an_exposed_server_gets_the_credentials_that_it_lacks(set_up, flags, made_up):
    policy, lines = set_up(*flags.split())
    values = dict(line.split(": ") for line in lines)
    assert ",".join(values) == made_up
    assert (who(policy) is None) == bool(made_up)
    if "Password" in values:
        assert log_in(policy.accounts, "owner", values["Password"]).is_owner
    if "Admin key" in values:
        keys = (values["API key"], values["Admin key"])
        assert [who(policy, authorization=f"Bearer {key}").is_owner for key in keys] == [False, True]


@pytest.mark.parametrize(
    ("flags", "headers", "verdict"),
    [
        ("", {"host": "localhost:7860", "origin": "http://localhost:7860"}, True),
        ("", {"host": "[::1]:7860"}, True),
        ("", {"host": "evil.test"}, "--allowed-hosts"),
        ("", {"host": "127.0.0.1.evil.test"}, "--allowed-hosts"),
        ("", {"host": "localhost:7860", "origin": "http://localhost:8000"}, "--allowed-origins"),
        ("", {"host": "localhost:7860", "origin": "null"}, "--allowed-origins"),
        ("", {"host": "localhost:7860", "x-forwarded-for": "203.0.113.7"}, "proxy or a tunnel"),
        ("--listen", {"host": "my-box:7860"}, True),
        ("--listen --no-auth", {"host": "192.0.2.1:7860"}, True),
        ("--listen --no-auth", {"host": "evil.test"}, "--allowed-hosts"),
        ("--allowed-hosts https://A.test/", {"host": "localhost", "origin": "https://a.test"}, True),
        ("--allowed-hosts a.test:8443", {"host": "a.test", "origin": "https://a.test:8443"}, True),
        ("", {"host": "localhost", "sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}, "other sites"),
        ("", {"host": "localhost", "sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"}, True),
        ("--allowed-hosts a.test", {"host": "localhost", "x-forwarded-host": "evil.test"}, "--allowed-hosts"),
        ("--allowed-hosts *.t.test", {"host": "me.t.test", "origin": "https://me.t.test"}, True),
        ("--allowed-hosts *.t.test", {"host": "me.t.test", "origin": "https://you.t.test"}, "--allowed-origins"),
        ("--allowed-origins https://a.test/", {"host": "localhost", "origin": "https://a.test"}, False),
    ],
)
def test_hosts_and_origins(set_up, flags, headers, verdict):
    origin_policy = set_up(*flags.split())[0].origin_policy
    if isinstance(verdict, bool):
        assert origin_policy.check(headers) is verdict
    else:
        with pytest.raises(GramaryeError, match=verdict):
            origin_policy.check(headers)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gradio-auth", "hunter2"], "Account 1 in --gradio-auth"),
        (["--gradio-auth", ""], "Account 1"),
        (["--gradio-auth", "a:hunter2,b:"], "Account 2"),
        (["--gradio-auth", "a:b,a:hunter2"], "name of an earlier"),
        (["--gradio-auth", "#a:hunter2"], "Account 1"),
        (["--gradio-auth", "a:b", "//c:hunter2"], "Begin a comment with #"),
        (["--gradio-auth-path", "missing.txt"], "missing.txt"),
        (["--api-key", ""], "not empty"),
        (["--admin-key", "hunter2 é"], "ASCII"),
        (["--no-auth", "--api-key", "hunter2"], "cannot go with"),
        (["--allowed-origins", "example.com"], "not an origin"),
        (["--subpath", "a/../b"], "--subpath takes"),
        (["--ssl-certfile", __file__], "certificate cannot be used"),
        (["--ssl-keyfile", __file__], "needs --ssl-certfile"),
    ],
)
def test_a_faulty_flag_never_starts_an_open_server(set_up, flags, cause):
    with pytest.raises(GramaryeError, match=cause) as refusal:
        set_up(*flags)
    assert "hunter2" not in refusal.value.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_accounts_from_a_file(set_up, tmp_path, encoding):
    (tmp_path / "accounts").write_bytes("ann:pä:ss\r\n\r\n bob:two, Ann:three,\r\n".encode(encoding))
    accounts = set_up("--gradio-auth-path", tmp_path / "accounts")[0].accounts
    users = [log_in(accounts, *account) for account in (("ann", "pä:ss"), ("bob", "two"), ("Ann", "three"))]
    assert [user.is_owner for user in users] == [True, False, False]
    for account in (("bob", "three"), ("nobody", "")):
        with pytest.raises(GramaryeError, match="wrong"):
            log_in(accounts, *account)


def test_an_account_that_is_commented_out_does_not_exist(set_up, tmp_path):
    (tmp_path / "accounts").write_text(
        "# People, by age\n#bob:secret\nann:a #1, #cy:secret\n  # di:secret, ed:secret\n"
    )
    accounts = set_up("--gradio-auth-path", tmp_path / "accounts")[0].accounts
    assert log_in(accounts, "ann", "a #1").is_owner
    for name in ("#bob", "bob", "#cy", "# di", "ed"):
        with pytest.raises(GramaryeError, match="wrong"):
            log_in(accounts, name, "secret")


def users_of(set_up, *names):
    """Each name's user id, and whether it has the owner's rights."""
    accounts = set_up("--gradio-auth", *(f"{name}:x" for name in names))[0].accounts
    return [(identity.user, identity.is_owner) for identity in (log_in(accounts, name, "x") for name in names)]


def test_data_follows_the_name_and_rights_the_first_place(set_up, tmp_path, caplog):
    set_up("--share")  # The account that is made up binds nothing.
    assert users_of(set_up, "ann", "bob") == [(OWNER, True), ("user:bob", False)]  # As the first release stored them.
    assert users_of(set_up, "zed", "ann", "bob") == [("user:zed", True), (OWNER, False), ("user:bob", False)]
    assert "kept for" not in caplog.text
    assert users_of(set_up, "bob", "owner") == [("user:bob", True), ("user:owner", False)]
    assert "kept for ann" in caplog.text
    assert users_of(set_up, "ann") == [(OWNER, True)]

    policy = set_up("--gradio-auth", "zed:x,ann:x", "--api-key", "k" * 16, "--admin-key", "a" * 16)[0]
    client, admin = (who(policy, authorization=f"Bearer {letter * 16}") for letter in "ka")
    assert (admin.user, admin.is_owner, client.is_owner) == ("user:zed", True, False)
    data = UserData(tmp_path, policy.accounts.owner)
    assert data.of(client.user) == data.of("user:zed") != data.of(OWNER)
    with pytest.raises(GramaryeError, match="wrong"):
        log_in(policy.accounts, "ann", "a" * 16)


def test_a_renamed_account_keeps_its_data_and_frees_its_name(set_up, tmp_path):
    users_of(set_up, "ann", "bob")
    names = tmp_path / "account-names.json"
    names.write_text(names.read_text().replace('"ann"', '"änna"').replace('"bob"', '"rob"'), encoding="utf-8")
    users = [user for user, _ in users_of(set_up, "änna", "rob", "ann", "bob")]
    assert users == [OWNER, "user:bob", "user:ann", "user:bob:2"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "JSON"), ("{}", "needs the id"), ('{"owner": "a", "user:a": "a"}', "both named a")],
)
def test_damaged_account_names_give_nobody_the_data(set_up, tmp_path, text, cause):
    (tmp_path / "account-names.json").write_text(text)
    with pytest.raises(GramaryeError, match=rf"account-names\.json cannot be used: .*{cause}"):
        users_of(set_up, "zed")


def test_a_client_with_an_old_password_keeps_nobody_out(set_up):
    accounts = set_up("--gradio-auth", "ann:new")[0].accounts
    for _ in range(10 * FREE_ATTEMPTS):
        with pytest.raises(GramaryeError, match="password is wrong"):
            log_in(accounts, "ann", "old")
        assert log_in(accounts, "ann", "new").is_owner


def test_a_browser_that_has_logged_in_has_tries_of_its_own(set_up):
    accounts = set_up("--gradio-auth", "ann:one,bob:one")[0].accounts
    anns, bobs = (dict([accounts.known_browser_cookie(name)]) for name in ("ann", "bob"))

    def use_up_tries(cookies):
        for number in range(FREE_ATTEMPTS):
            with pytest.raises(GramaryeError, match="password is wrong"):
                log_in(accounts, "ann", str(number), cookies)
        with pytest.raises(GramaryeError, match="too many"):
            log_in(accounts, "ann", "one", cookies)

    use_up_tries(bobs)
    with pytest.raises(GramaryeError, match="too many"):
        log_in(accounts, "ann", "one", dict.fromkeys(anns, "made up"))
    assert log_in(accounts, "ann", "one", anns).is_owner
    use_up_tries(anns)


def test_a_login_outlasts_a_restart_but_not_a_new_password(set_up, tmp_path):
    accounts = set_up("--gradio-auth", "ann:one,bob:one")[0].accounts
    cookie = f"{accounts.cookie_name}={accounts.cookie_for(log_in(accounts, 'bob', 'one'))}"
    restarted = set_up("--gradio-auth", "ann:one,bob:one")[0]
    assert who(restarted, cookie=cookie).name == "bob"
    assert who(restarted, cookie=cookie.replace(f"={b'bob'.hex()}", f"={b'ann'.hex()}")) is None
    assert who(set_up("--gradio-auth", "ann:one,bob:two")[0], cookie=cookie) is None
    assert os.name == "nt" or (tmp_path / "login.key").stat().st_mode & 0o077 == 0


def test_the_admin_key_lets_in_an_owner_whom_a_stranger_has_locked_out(set_up):
    accounts = set_up("--gradio-auth", "ann:one", "bob:two", "--admin-key", "k" * 16)[0].accounts
    for name, password in [*(("ann", str(n)) for n in range(FREE_ATTEMPTS)), ("ann", "one"), ("bob", "k" * 16)]:
        with pytest.raises(GramaryeError):
            log_in(accounts, name, password)
    assert log_in(accounts, "ann", "k" * 16).is_owner


@pytest.mark.parametrize("name", ["ann", "unknown"])
def test_guesses_are_slowed_to_one_a_minute(name):
    now, num_guesses = 0, 0
    throttle = Throttle(lambda: now)
    throttle.reset("ann")
    for now in range(3600):
        try:
            throttle.check(name)
        except GramaryeError:
            continue
        throttle.record_failure(name, str(now).encode())
        num_guesses += 1
    assert 3600 // LONGEST_WAIT_SECONDS <= num_guesses <= 3600 // LONGEST_WAIT_SECONDS + FREE_ATTEMPTS + 6
    throttle.check("someone else")


def test_each_guest_has_a_folder_of_their_own(tmp_path):
    folders = [UserData(tmp_path).of(f"user:{name}").root for name in ("ann", "Ann", "../ann", "..", "owner")]
    assert {folder.parent for folder in folders} == {tmp_path / "users"}
    assert len({folder.name.lower() for folder in folders}) == len(folders)
