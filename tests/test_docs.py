"""The manual's links lead somewhere, and it covers every error code."""

import functools
import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from mdit_py_plugins.anchors import anchors_plugin

from modules.contracts.errors import ErrorCode
from tests.support.server import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCE_FOLDERS = ("benchmarks", "extensions", "grammars", "loaders", "modules", "notebooks", "scripts", "tests")


@functools.cache
def parse(page):
    markdown = MarkdownIt().enable("table").use(anchors_plugin, max_level=6)  # Its anchors are GitHub's.
    return markdown.parse(page.read_text(encoding="utf-8"))


def links_of(page):
    inline = (child for token in parse(page) for child in token.children or ())
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def resolves(link, page):
    url = urlsplit(link)
    target = page.parent / unquote(url.path) if url.path else page
    if not target.exists():
        return False
    return not url.fragment or unquote(url.fragment) in {token.attrGet("id") for token in parse(target.resolve())}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in links_of(page) if not urlsplit(link).scheme and not resolves(link, page)] == []


def test_pages_that_the_source_mentions_exist():
    files = [*ROOT.glob("*.py"), *(path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))]
    mentions = {
        (str(path.relative_to(ROOT)), link)
        for path in files
        if path.suffix in (".py", ".js", ".html", ".ipynb")
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(encoding="utf-8"))
    }
    assert mentions
    assert sorted((path, link) for path, link in mentions if not resolves(link, ROOT / "README.md")) == []


def test_troubleshooting_gives_every_error_code_with_its_status():
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)`\*? \| (\d{3}) \|", page, re.MULTILINE)
    assert sorted(rows) == sorted((code.value, str(code.status.value)) for code in ErrorCode)
