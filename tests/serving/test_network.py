"""Share links and TLS. The tunnel's program is a stand-in, and nothing leaves this machine."""

import datetime
import ipaddress
import os
import platform
import re
import ssl
import sys

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from modules.contracts.errors import GramaryeError
from modules.serving.network import keep_tunnel
from tests.support.server import FORKED, Server, error_of, is_running, wait_until

MACHINE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
PROGRAM = f"hf/gradio/frpc/frpc_{platform.system().lower()}_{MACHINE}_v0.3"  # Gradio would download it.
TUNNEL = """#!{python}
import os, pathlib, time
pathlib.Path({pid_file!r}).write_text(str(os.getpid()))
print("start proxy success: https://abc.share.test", flush=True)
time.sleep(200)
"""


@pytest.mark.skipif(os.name == "nt", reason="The stand-in is a script.")
@pytest.mark.slow
def test_a_share_link_is_locked_and_its_failure_leaves_the_server_up(tmp_path):
    program = tmp_path / PROGRAM
    program.parent.mkdir(parents=True)
    program.write_text(TUNNEL.format(python=sys.executable, pid_file=str(tmp_path / "pid")))
    program.chmod(0o755)
    variables = {"HF_HOME": str(tmp_path / "hf"), "GRADIO_SHARE_SERVER_ADDRESS": "127.0.0.1:1"}
    with Server(tmp_path, "--share", "--nowebui", "--verbose", command=FORKED, variables=variables) as server:
        wait_until(lambda: "Share link: https://abc.share.test (API" in server.log.read_text())
        key = re.search(r"API key: (\S+)", server.log.read_text())[1]
        shared = {"Host": "abc.share.test"}
        assert error_of(server.http.get("/v1/models")) == (401, "unauthorized")
        assert error_of(server.http.get("/v1/models", headers=shared | {"x-api-key": key + "x"})) == (
            401,
            "unauthorized",
        )
        assert server.http.get("/v1/models", headers=shared | {"x-api-key": key}).status_code == 200
        assert error_of(server.http.get("/health", headers={"Host": "other.share.test"})) == (403, "forbidden")
        assert server.health() == {"status": "no_model"}
        os.kill(pid := int((tmp_path / "pid").read_text()), 15)
        wait_until(lambda: "There is no share link: its program ended" in server.log.read_text())
        assert server.health() == {"status": "no_model"}
    assert server.log.read_text().count(key) == 1
    assert not is_running(pid)


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_tunnel_that_cannot_be_opened_says_why(tmp_path, monkeypatch):
    program = tmp_path / PROGRAM
    program.parent.mkdir(parents=True)
    program.touch()
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("GRADIO_SHARE_SERVER_ADDRESS", "127.0.0.1:1")
    with pytest.raises(GramaryeError, match=r"There is no share link: .*Permission denied.*--allowed-hosts"):
        await keep_tunnel("127.0.0.1", 1, tmp_path, pytest.fail)


@pytest.mark.slow
def test_tls_and_keys_count_on_both_ports(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(1))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    (tmp_path / "cert.pem").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    flags = ["--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem", "--api-key", "k" * 16, "--api-port", "0"]
    trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with (
        Server(tmp_path, "--nowebui", *flags, command=FORKED) as server,
        httpx.Client(verify=trust, trust_env=False) as client,
    ):
        urls = re.findall(r"https://\S+/v1", server.log.read_text())
        assert len(set(urls)) == 2
        for url in urls:
            assert client.get(f"{url}/models").status_code == 401
            assert client.get(f"{url}/models", headers={"Authorization": "Bearer " + "k" * 16}).status_code == 200
