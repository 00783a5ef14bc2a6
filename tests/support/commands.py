"""Runs a command of `server.py` inside the test process."""

import contextlib
import io
from subprocess import CompletedProcess

from modules.cli.main import main


def run_command(folder, *arguments):
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        status = main(list(map(str, arguments)))
    return CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())
