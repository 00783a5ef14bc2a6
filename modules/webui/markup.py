"""Renders the page's HTML from the Jinja macros in templates/, which escape every value."""

import math
import time
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from modules.models.inspection.report import size_text
from modules.serving.request_context import model_name, redact
from modules.store.drafts import UnsavedDrafts
from modules.store.named_files import list_removed
from modules.webui.control_names import with_control_names, with_job_control_names, with_setting_names

_MAX_REMOVED_SHOWN = 50


def render(template: str, macro: str, *arguments: object, **values: object) -> Markup:
    """Calls one macro of `templates/<template>.html`."""
    html = getattr(_environment().get_template(f"{template}.html").module, macro)(*arguments, **values)
    return Markup(html.encode(errors="replace").decode())  # A file name may hold bytes that are not UTF-8.


def notice(text: str, kind: str = "problem") -> Markup:
    """`kind` is "problem", "warning" or "note"."""
    return render("parts", "notice", text, kind)


def recovery_lists(folder: Path, open_text: str | None = None) -> Markup:
    """Lists the folder's unsaved drafts and its removed or replaced files. Empty if there are none.

    Its buttons have the actions `open-draft` and `restore`, and the field `id`.
    """
    drafts = [listed for listed in UnsavedDrafts(folder).all() if listed.draft.text != open_text]
    return render("recovery", "lists", drafts, list_removed(folder)[:_MAX_REMOVED_SHOWN], time.time())


def duration_text(seconds: float) -> str:
    if seconds < 60:
        return f"{math.ceil(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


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
    environment.globals.update(
        redact=redact,
        model_name=model_name,
        with_control_names=with_control_names,
        with_job_control_names=with_job_control_names,
        with_setting_names=with_setting_names,
        size_text=size_text,
    )
    return environment
