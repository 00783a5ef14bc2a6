"""The Python library with its workers and sandboxes forked from the tests' fork servers, and the scripted loader."""

import subprocess
from unittest import mock

from loaders.registry import Registry
from tests.support.fork_server import CAN_FORK, PipedFork, forking_children
from tests.support.scripted_loader import SPEC


def quick_library(is_forked=True):
    """Unless `is_forked`, the library's own process is still a fresh child of this one."""
    entry, starter = f"{__name__}:serve", subprocess
    if is_forked and CAN_FORK:
        starter = mock.Mock(Popen=lambda *_, **__: PipedFork(entry))
    return mock.patch.multiple("gramarye.modules.library.process", ENTRY=entry, subprocess=starter)


def serve(channel):
    from modules.library.service import main  # noqa: PLC0415

    registry = Registry()
    registry.specs.append(SPEC)
    with forking_children(), mock.patch.object(main, "Registry", return_value=registry):
        main.serve(channel)
