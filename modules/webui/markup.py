"""The page's HTML comes from the macros in templates/, which escape every value."""

import time
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from modules.serving.request_context import model_name, redact
from modules.store.drafts import UnsavedDrafts
from modules.store.named_files import list_removed

MAX_REMOVED_SHOWN = 50


# MERGED markup: The page's HTML comes from the macros in templates/, which escape every value.


def render(template: str, macro: str, *arguments: object, **values: object) -> Markup:
    """Calls one macro of `templates/<template>.html`."""
    html = getattr(_environment().get_template(f"{template}.html").module, macro)(*arguments, **values)
    return Markup(html.encode(errors="replace").decode())  # A file's name may hold what is not Unicode.


def notice(text: str, kind: str = "problem") -> Markup:
    """`kind` is "problem", "warning" or "note"."""
    return render("parts", "notice", text, kind)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(redact=redact, model_name=model_name)
    return environment


# MERGED recovery: Lists what can be had back of one kind of file: unsaved drafts, and files that were removed or replaced.  # noqa: E501


def recovery_lists(folder: Path, open_text: str | None = None) -> Markup:
    """Its buttons have the actions `open-draft` and `restore`, and the field `id`. Empty if there is nothing."""
    drafts = [listed for listed in UnsavedDrafts(folder).all() if listed.draft.text != open_text]
    return render("recovery", "lists", drafts, list_removed(folder)[:MAX_REMOVED_SHOWN], time.time())
