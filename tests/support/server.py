"""A client for a server on a loopback port, and a server that runs as a process."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from tests.support.fork_server import fork_server_py

ROOT = Path(__file__).resolve().parents[2]
SERVER = (sys.executable, ROOT / "server.py")
FORKED = ()  # A command that spares the imports. It cannot show what a start imports, or that children die with it.


def wait_until(condition, seconds=120):
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, "the condition never held"
        time.sleep(0.02 if waited < 1 else 0.1)  # Asking takes CPU time from the work that is awaited.
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sse_chunks(response):
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


class ServerClient:
    """Requests to the server at `url`, whose data folder is `data`."""

    def __init__(self, url, data):
        self.url, self.data = url, data
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def health(self):
        return self.http.get("/health").json()

    def wait_for(self, *states):
        return wait_until(lambda: (health := self.health())["status"] in states and health)

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, "temperature": 0, "max_tokens": 64} | fields)

    def chat(self, message, **fields):
        body = {"messages": [{"role": "user", "content": message}], "temperature": 0, "max_tokens": 64}
        return self.http.post("/v1/chat/completions", json=body | fields)

    def stream(self, prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 900, "stream": True}
        return self.http.stream("POST", "/v1/completions", json=body | fields)


class Server(ServerClient):
    """`server.py` as a process, for tests of its log, signals, environment or child processes."""

    def __init__(self, folder, *flags, command=SERVER, variables=None):
        self.log = folder / "server.log"
        start = fork_server_py if command is FORKED else subprocess.Popen
        with self.log.open("w") as log:
            self.process = start(
                [*command, "--listen-port", "0", "--user-data-dir", folder / "data", *flags],
                cwd=folder,
                env=os.environ | (variables or {}),
                stdout=log,
                stderr=log,
            )
        super().__init__(wait_until(self._announced_url), folder / "data")

    @classmethod
    def scripted(cls, folder, model, *flags, command=SERVER):
        variables = {"PYTHONPATH": f"{model}{os.pathsep}{ROOT}"}
        return cls(folder, "--model", model, "--loader", "scripted", *flags, command=command, variables=variables)

    def _announced_url(self):
        assert self.process.poll() is None, self.log.read_text()
        match = re.search(r"Gramarye is at (\S+) ", self.log.read_text())
        return match and match[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()


def text_of(response):
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def error_of(response):
    error = response.json()["error"]
    assert {"message", "type", "param", "code"} <= error.keys()
    return response.status_code, error["code"]
