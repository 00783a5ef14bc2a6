"""The loader that docs/loaders.md shows, built and installed as a package of its own."""

import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT, error_of, text_of


@pytest.mark.packaging
def test_the_documented_loader_works_with_no_edit_to_ours(serve, tmp_path, monkeypatch):
    files = re.findall(
        r"^`(\w+\.\w+)`.*:\n\n```\w+\n((?s:.*?))```", (ROOT / "docs/loaders.md").read_text(), re.MULTILINE
    )
    (tmp_path / "package").mkdir()
    for name, text in files:
        (tmp_path / "package" / name).write_text(text)
    install = ["pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", *install, tmp_path / "package"], check=True, capture_output=True)
    (tmp_path / "poem.bigram").write_text("the quick")
    flags = ["--model", tmp_path / "poem.bigram", "--smoothing", "2", "--nowebui"]
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with serve(*flags) as server:
        assert text_of(server.complete("t")) == "he quick"
        assert text_of(server.complete("t", choice=["no", "hello"])) == "hello"
        assert error_of(server.http.post("/v1/embeddings", json={"input": "a"})) == (400, "unsupported")
