"""Starts the product's child processes as forks of an interpreter that has already imported their libraries.

A fresh worker spends seconds importing torch, and the tests start hundreds. A fork is still a real process with its
own pipes, signals and exit status.
Servers and commands that run as processes start their children the ordinary way.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

import psutil

from modules.isolation.channel import run_child
from modules.isolation.child import Child

ROOT = Path(__file__).resolve().parents[2]
_IS_SUPPORTED = sys.platform == "linux" and not shutil.which("nvidia-smi")  # CUDA does not survive a fork.
_MAX_MESSAGE_BYTES = 2**17
_READ_AT_IMPORT = ("PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
_SANDBOX_IMPORTS = ("modules.grammar.explorer", "modules.conversation.templates", "modules.models.planner")
_WORKER_IMPORTS = ("modules.engine.worker", "loaders.transformers.loader", "transformers.models.llama.modeling_llama")
_FORKING_MAIN = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import server, {__name__} as forks
with forks.forking_children(): sys.exit(server.main())
"""
FORKING_SERVER = (sys.executable, "-c", _FORKING_MAIN)  # Stands in for `server.py`.


@contextlib.contextmanager
def forking_children():
    """Within the block, sandboxes, workers and model jobs are forks."""
    start_fresh = Child.start
    for_sandboxes, for_workers = ForkServer(*_SANDBOX_IMPORTS), ForkServer(*_WORKER_IMPORTS)
    for_trainers = ForkServer("modules.training.trainer", "transformers.models.llama.modeling_llama")
    by_module = {
        "modules.training.trainer": for_trainers,
        "modules.isolation.channel": for_sandboxes,
        "modules.engine.worker": for_workers,
        "modules.models.job_process": for_workers,
    }

    async def start(entry, *, show_output=False, variables=None):
        fork_server = by_module.get(entry.partition(":")[0])
        if fork_server and fork_server.can_fork() and not variables:
            return Child(await fork_server.fork(entry), show_output)
        return await start_fresh(entry, show_output=show_output, variables=variables)

    with contextlib.ExitStack() as stack, mock.patch.object(Child, "start", start):
        for fork_server in set(by_module.values()):
            stack.callback(fork_server.close)
        yield


class ForkServer:
    """Its process starts with the first fork, and ends when `close` is called or this process dies."""

    def __init__(self, *preloaded):
        self._command = [sys.executable, "-m", __name__, *preloaded]
        self._environment = dict(os.environ)
        self._lock = threading.Lock()
        self._process = None

    def can_fork(self):
        """A test that changes a variable which is read at import needs a fresh interpreter."""
        return _IS_SUPPORTED and all(os.environ.get(name) == self._environment.get(name) for name in _READ_AT_IMPORT)

    async def fork(self, entry):
        (child_stdin, stdin), (stdout, child_stdout), (stderr, child_stderr), (status, reporter) = (
            os.pipe() for _ in range(4)
        )
        pid = self._request(entry, [child_stdin, child_stdout, child_stderr, reporter])
        loop = asyncio.get_running_loop()
        try:
            pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(stdin, "wb"))
            return _ForkedProcess(pid, pipe, *[await _reader_of(each) for each in (stdout, stderr, status)])
        except asyncio.CancelledError:  # Like asyncio, leave no process behind.
            with contextlib.suppress(psutil.NoSuchProcess):
                (process := psutil.Process(pid)).kill()
                process.wait()
            raise

    def close(self):
        if self._process:
            self._socket.close()
            self._process.wait(20)

    def _request(self, entry, descriptors):
        with self._lock:
            if self._process is None:
                self._socket, other_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with other_end:
                    self._process = subprocess.Popen(self._command, stdin=other_end, cwd=ROOT, env=self._environment)
            socket.send_fds(self._socket, [json.dumps([entry, os.getcwd(), dict(os.environ)]).encode()], descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            return int(self._socket.recv(_MAX_MESSAGE_BYTES))


def child_processes(pid=None):
    """Every process below that one, or below this one, apart from the fork servers."""
    parent = psutil.Process(pid)
    return set(parent.children(recursive=True)) - set(filter(_is_fork_server, parent.children()))


def _is_fork_server(process):
    try:
        return process.cmdline()[1:3] == ["-m", __name__]
    except psutil.NoSuchProcess:
        return False


class _ForkedProcess:
    """The part of asyncio's Process that the product uses."""

    def __init__(self, pid, stdin, stdout, stderr, status):
        self.pid, self.stdin, self.stdout, self.stderr = pid, stdin, stdout, stderr
        self._exit = asyncio.create_task(status.read())

    @property
    def returncode(self):
        return int(self._exit.result()) if self._exit.done() else None

    async def wait(self):
        await asyncio.shield(self._exit)
        return self.returncode


async def _reader_of(descriptor):
    reader = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(descriptor, "rb"))
    return reader


def _serve(preloaded):
    gc.disable()
    for name in preloaded:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each fork's collector writes to, and so copies, every page.
    gc.enable()
    requests = socket.socket(fileno=os.dup(0))
    running = {}  # By a descriptor that becomes readable when the fork ends: its pid, and the pipe for its status.
    while True:
        for ready in select.select([requests, *running], [], [])[0]:
            if ready is not requests:
                _report_exit(*running.pop(ready))
                os.close(ready)
                continue
            message, descriptors, *_ = socket.recv_fds(requests, _MAX_MESSAGE_BYTES, 4)
            if not message:
                os._exit(0)
            *streams, reporter = descriptors
            if (pid := os.fork()) == 0:
                unused = [requests.detach(), reporter, *running, *(pipe for _, pipe in running.values())]
                _become_child(*json.loads(message), streams, unused)
            for stream in streams:
                os.close(stream)
            running[os.pidfd_open(pid)] = pid, reporter
            requests.send(str(pid).encode())


def _report_exit(pid, reporter):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(BrokenPipeError):  # The test's event loop has closed.
        os.write(reporter, str(status).encode())
    os.close(reporter)


def _become_child(entry, folder, environment, streams, unused):
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        for descriptor in (*streams, *unused):
            os.close(descriptor)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        run_child(entry)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1:])
