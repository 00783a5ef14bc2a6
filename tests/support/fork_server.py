"""Starts the product's child processes as forks of an interpreter that has already imported their libraries.

A fresh worker spends seconds importing torch, and the tests start hundreds. A fork is still a real process with its
own pipes, signals and exit status.
A server can be forked too. A real `server.py` starts its children the ordinary way.
"""

import asyncio
import contextlib
import functools
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import psutil

from loaders.memory import huge_page_variables
from modules.isolation.channel import run_child
from modules.isolation.child import Child

ROOT = Path(__file__).resolve().parents[2]
CAN_FORK = sys.platform == "linux" and not shutil.which("nvidia-smi")  # CUDA does not survive a fork.
_MAX_MESSAGE_BYTES = 2**17
_FOLDER_VARIABLE = "GRAMARYE_FORK_SERVERS"  # Where their sockets are.
ASSETS_VARIABLE = "GRAMARYE_GRADIO_ASSETS"  # A folder that a forked server serves in place of Gradio's.
_IMPORTS = {
    "sandboxes": (
        *("modules.grammar.explorer", "modules.grammar.readers.gbnf", "modules.grammar.readers.lark"),
        *("modules.grammar.schema.compiler", "modules.grammar.calls", "modules.models.planner"),
        *("modules.conversation.prompt", "modules.conversation.attachments", "modules.extraction.tables.sheets"),
    ),
    "workers": (*("modules.engine.worker", "loaders.transformers.loader", "transformers.models.llama.modeling_llama"),),
    "servers": ("server", "modules.cli.main", "modules.cli.serve"),
}
_LATE_IMPORTS = {
    "modules.training.trainer": ("peft.tuners.lora.bnb",),  # PEFT imports it for its first adapter.
    "modules.serving.network": ("gradio",),
    "tests.support.library": ("modules.library.service.main",),
}
# They read HF_HOME and the like only once, so each fork imports them again.
_READERS_OF_VARIABLES = ("huggingface_hub.constants", "gradio.tunneling", "gradio.networking")
_KIND_BY_MODULE = {
    "modules.isolation.channel": "sandboxes",
    "modules.engine.worker": "workers",
    "modules.models.job_process": "workers",
    "modules.training.trainer": "workers",
    "extensions.voice.worker": "workers",
    "modules.serving.network": "servers",
}
_MAIN = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import server, {__name__} as forks
with forks.forking_children(): sys.exit(server.main())
"""
# A command that stands in for `server.py`. Its children are forks, so they lack its PYTHONPATH.
QUICK_COMMAND = (sys.executable, "-c", _MAIN)
_fork_server_pids = set()


@contextlib.contextmanager
def running_fork_servers(shares_imports):
    """Each imports its libraries for the first fork, and ends with the block or when this process dies.

    With `shares_imports`, this process imports the workers' libraries now, and their fork server is a fork of it.
    """
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=os.environ.get(_FOLDER_VARIABLE)))
        stack.enter_context(mock.patch.dict(os.environ, {_FOLDER_VARIABLE: folder}))
        for kind in _IMPORTS if CAN_FORK else ():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{kind}")
                listener.listen()
                start = _serving_from_fork if shares_imports and kind == "workers" else _serving_afresh
                _fork_server_pids.add(stack.enter_context(start(kind, listener)))
        yield


@contextlib.contextmanager
def _serving_afresh(kind, listener):
    command = [sys.executable, "-m", __name__, kind, str(listener.fileno())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT, pass_fds=[listener.fileno()]) as process:
        yield process.pid


@contextlib.contextmanager
def _serving_from_fork(kind, listener):
    _preload(*_IMPORTS[kind])
    stdin, lifeline = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # xdist's thread only reads a pipe.
        pid = os.fork()
    if pid == 0:
        try:
            os.close(lifeline)
            os.dup2(stdin, 0)
            warnings.simplefilter("ignore", DeprecationWarning)  # As it is outside pytest.
            _serve(kind, listener)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(stdin)
    try:
        yield pid
    finally:
        os.close(lifeline)
        os.waitpid(pid, 0)


@contextlib.contextmanager
def forking_children():
    """Within the block, sandboxes, workers, model jobs, trainers and tunnels are forks. It needs the fork servers."""
    start_fresh = Child.start.__func__
    by_module = {module: ForkServer(kind) for module, kind in _KIND_BY_MODULE.items()}

    async def start(cls, entry, *, show_output=False, variables=None):
        fork_server = by_module.get(entry.partition(":")[0])
        # A fork goes without huge pages, which change only its speed.
        if fork_server and fork_server.can_fork() and (not variables or variables == huge_page_variables()):
            return cls(await fork_server.fork(entry), show_output)
        return await start_fresh(cls, entry, show_output=show_output, variables=variables)

    with mock.patch.object(Child, "start", classmethod(start)):
        yield


class ForkServer:
    """The client's side."""

    def __init__(self, kind):
        self._address = f"{os.environ[_FOLDER_VARIABLE]}/{kind}"
        self._python_path = os.environ.get("PYTHONPATH")

    def can_fork(self):
        """A test that changes where modules are found needs a fresh interpreter."""
        return CAN_FORK and os.environ.get("PYTHONPATH") == self._python_path

    async def fork(self, entry):
        pid, stdin, stdout, stderr, status = self.request_with_pipes(entry)
        loop = asyncio.get_running_loop()
        try:
            pipe, _ = await loop.connect_write_pipe(asyncio.Protocol, os.fdopen(stdin, "wb"))
            return _ForkedProcess(pid, pipe, *[await _reader_of(each) for each in (stdout, stderr, status)])
        except asyncio.CancelledError:  # Like asyncio, leave no process behind.
            with contextlib.suppress(psutil.NoSuchProcess):
                (process := psutil.Process(pid)).kill()
                process.wait()
            raise

    def request_with_pipes(self, entry):
        (child_stdin, stdin), (stdout, child_stdout), (stderr, child_stderr), (status, reporter) = (
            os.pipe() for _ in range(4)
        )
        pid = self.request(entry, [child_stdin, child_stdout, child_stderr, reporter], os.getcwd(), os.environ)
        return pid, stdin, stdout, stderr, status

    def request(self, entry, descriptors, folder, environment):
        """`entry` is as for `run_child`, or a list of arguments for `server.py`."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(self._address)
            message = json.dumps([entry, folder, dict(environment)], default=str)
            socket.send_fds(connection, [message.encode()], descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            return int(connection.recv(_MAX_MESSAGE_BYTES))


def fork_server_py(arguments, *, cwd, env=os.environ, stdout=sys.__stdout__, stderr=sys.__stderr__):
    """Like `Popen([*QUICK_COMMAND, *arguments], ...)`, but what the libraries read at import is already read."""
    if not CAN_FORK:
        return subprocess.Popen([*QUICK_COMMAND, *arguments], cwd=cwd, env=env, stdout=stdout, stderr=stderr)
    status, reporter = os.pipe()
    streams = [os.open(os.devnull, os.O_RDONLY), os.dup(stdout.fileno()), os.dup(stderr.fileno())]
    return _ForkedPopen(ForkServer("servers").request(arguments, [*streams, reporter], cwd, env), status)


class _ForkedPopen:
    """The part of Popen that the tests use."""

    def __init__(self, pid, status):
        self.pid, self._status, self.returncode = pid, status, None
        self.terminate = functools.partial(self.send_signal, signal.SIGTERM)
        self.kill = functools.partial(self.send_signal, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait(None)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._status], [], [], timeout)[0]:
            with open(self._status) as status:
                self.returncode = int(status.read())
        return self.returncode

    def wait(self, timeout):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("server.py", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class PipedFork(_ForkedPopen):
    """Like `Popen(child_command(entry))` with three pipes."""

    def __init__(self, entry):
        pid, stdin, stdout, stderr, status = ForkServer("servers").request_with_pipes(entry)
        super().__init__(pid, status)
        self.stdin, self.stdout, self.stderr = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb"), os.fdopen(stderr, "rb")

    def __exit__(self, *_):
        for pipe in (self.stdin, self.stdout, self.stderr):
            pipe.close()
        super().__exit__()


def child_processes():
    """Every process below this one, apart from the fork servers."""
    return {each for each in psutil.Process().children(recursive=True) if each.pid not in _fork_server_pids}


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


def _serve(kind, listener):
    running = {}  # The pipe for each fork's exit status, by its pid.
    # SIGCHLD wakes the loop through a pipe. os.pidfd_open would be simpler, but conda's Python lacks it.
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        for ready in select.select([sys.__stdin__, listener, signals], [], [])[0]:
            if ready is sys.__stdin__:
                os._exit(0)
            elif ready is listener:
                _fork(kind, listener, running, (signals, wakeup))
            else:
                os.read(signals, _MAX_MESSAGE_BYTES)
                _report_exits(running)


@functools.cache
def _preload(*modules):
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each fork's collector writes to, and so copies, every page.
    gc.enable()


def _modules_for(entry):
    if isinstance(entry, list):
        has_page = entry[0].startswith("-") and "--nowebui" not in entry  # A subcommand would come first.
        return ("modules.webui.page",) if has_page else ()
    module = entry.partition(":")[0]
    return module, *_LATE_IMPORTS.get(module, ())


def _fork(kind, listener, running, signal_pipe):
    with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):  # A test may kill the client.
        message, descriptors, *_ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, 4)
        if not message:
            return
        *streams, reporter = descriptors
        entry, folder, environment = json.loads(message)
        _preload(*_IMPORTS[kind], *_modules_for(entry))
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            unused = [listener.detach(), connection.detach(), reporter, *signal_pipe, *running.values()]
            _become_child(entry, folder, environment, streams, unused)
        for stream in streams:
            os.close(stream)
        running[pid] = reporter
        connection.send(str(pid).encode())


def _report_exits(running):
    for pid in list(running):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with contextlib.suppress(BrokenPipeError):  # The test's event loop has closed.
                os.write(running[pid], str(os.waitstatus_to_exitcode(status)).encode())
            os.close(running.pop(pid))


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
        for module in filter(None, map(sys.modules.get, _READERS_OF_VARIABLES)):
            importlib.reload(module)
        if not isinstance(entry, list):
            run_child(entry)
            os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    _become_server_py(entry)


def _become_server_py(arguments):
    """It exits as a program does, after its threads and exit handlers."""
    sys.argv[1:] = arguments
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if (assets := os.environ.get(ASSETS_VARIABLE)) and "gradio" in sys.modules:
        sys.modules["gradio.routes"].BUILD_PATH_LIB = assets
    with forking_children():
        sys.exit(sys.modules["server"].main())


if __name__ == "__main__":
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
