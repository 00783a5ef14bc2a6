"""Gives the test files that share servers to one of pytest's processes, since each would start its own."""

import functools
import re

from xdist.scheduler import LoadFileScheduling

from tests.support.server import ROOT

# Many files use several of the first kind, which so go together.
GROUPS = (r"\b(real|transformers|gguf|scripted|empty)_server\b", r"\bextension_server\b")


class SharedServerScheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        return _group_of(super()._split_scope(nodeid))


@functools.cache
def _group_of(file):
    source = (ROOT / file).read_text(encoding="utf-8")
    return next((group for group in GROUPS if re.search(group, source)), file)
