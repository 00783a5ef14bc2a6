"""Lists what can be had back of one kind of file: unsaved drafts, and files that were removed or replaced."""

import time
from pathlib import Path

from markupsafe import Markup

from modules.store.named_files import list_removed
from modules.store.unsaved_drafts import UnsavedDrafts
from modules.webui.markup import render

MAX_REMOVED_SHOWN = 50


def recovery_lists(folder: Path, open_text: str | None = None) -> Markup:
    """Its buttons have the actions `open-draft` and `restore`, and the field `id`. Empty if there is nothing."""
    drafts = [listed for listed in UnsavedDrafts(folder).all() if listed.draft.text != open_text]
    return render("recovery", "lists", drafts, list_removed(folder)[:MAX_REMOVED_SHOWN], time.time())
