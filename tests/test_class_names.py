"""A class's name is enough to find it."""

import re
from collections import defaultdict

from tests.support.server import ROOT


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (*ROOT.glob("modules/**/*.py"), *ROOT.glob("loaders/**/*.py")):
        for name in re.findall(r"^ *class _?(\w+)[(:\[]", path.read_text(encoding="utf-8"), re.MULTILINE):
            places[name].append(path.relative_to(ROOT).as_posix())
    assert places["RequestState"] == ["modules/engine/request_state.py"]
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
