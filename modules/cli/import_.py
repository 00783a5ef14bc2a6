"""The `import` subcommand: imports another program's data folder and prints a report."""

import io
import shlex
import sys
import textwrap
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence

from loaders.registry import Registry
from modules.cli.flags import models_dir, server_flag_names
from modules.cli.terminal import printable
from modules.compat.importer.installation import Destination, import_installation
from modules.compat.importer.job import ReportEntry
from modules.store.paths import UserData, default_user_data_dir

_MAX_NAMES_SHOWN = 12
_WIDTH = 110


def run(flags: Namespace, registry: Registry) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the console cannot encode must not end the report.
        sys.stdout.reconfigure(errors="backslashreplace")
    data = UserData(flags.user_data_dir)
    lora_dir = flags.lora_dir or data.loras
    destination = Destination(data, models_dir(flags), lora_dir, registry, server_flag_names(registry))
    print(f"Importing {flags.folder} into {data.root}", flush=True)
    report = import_installation(flags.folder, destination, flags.dry_run, flags.restore)
    for line in _report_lines(report.entries, flags):
        print(printable(line))
    if report.flags:
        command = shlex.join(["python3", "scripts/start.py", *_folder_flags(flags), *report.flags])
        print(f"\nTo start as CMD_FLAGS.txt did:\n  {command}")
    if flags.dry_run:
        print("\nThis was a dry run: nothing was written.")
    return int(not any(entry.status in ("imported", "present") for entry in report.entries) and not report.flags)


def _report_lines(entries: Sequence[ReportEntry], flags: Namespace) -> Iterator[str]:
    """Groups the entries by reason, since many files are often skipped for the same one."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for status, subject, text in entries:
        heading, item = (subject, text) if status in ("imported", "present") else (text, subject)
        groups[status][heading].append(item)
    yield from ("", "Would bring:" if flags.dry_run else "Brought:")
    for kind, names in groups["imported"].items():
        shown = names if flags.verbose else names[:_MAX_NAMES_SHOWN]
        rest = f"; and {len(names) - len(shown)} more (--verbose lists all)" if shown != names else ""
        yield from _wrapped(f"{kind} ({len(names)}): {'; '.join(shown)}{rest}")
    if not groups["imported"]:
        yield "  Nothing new."
    if groups["present"]:
        yield from ("", "Here already:")
        yield from _wrapped(", ".join(f"{kind} ({len(names)})" for kind, names in groups["present"].items()))
    for status, title in (("attention", "To look at:"), ("skipped", "Skipped:")):
        yield from ("", title) if groups[status] else ()
        last_paths: list[str] = []
        for reason, paths in groups[status].items():
            yield from () if paths == last_paths else (f"  {path}" for path in paths)
            yield from _wrapped(reason, " " * 6)
            last_paths = paths


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    hanging_indent = " " * (len(indent) + 2)
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=hanging_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _folder_flags(flags: Namespace) -> list[str]:
    data = None if flags.user_data_dir == default_user_data_dir() else flags.user_data_dir
    given = {"--user-data-dir": data, "--model-dir": flags.model_dir, "--lora-dir": flags.lora_dir}
    return [word for flag, path in given.items() if path for word in (flag, str(path))]
