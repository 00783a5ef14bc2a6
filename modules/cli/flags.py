"""The command line. It imports nothing heavy, so that --help is instant."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loaders.registry import Registry
from loaders.specs import TRUST_REMOTE_CODE
from modules.catalog.model_settings import COMMON_OPTIONS, declared_options
from modules.cli.access_flags import add_access_flags
from modules.cli.cluster_flags import add_cluster_flags
from modules.cli.extract_flags import add_extract_flags
from modules.cli.flag_types import path, within
from modules.contracts.constraints import ConstraintKind
from modules.contracts.loader import LoaderOption
from modules.migration.flags import translate
from modules.store.paths import UserData, default_user_data_dir


def parse_arguments(arguments: Sequence[str], registry: Registry) -> argparse.Namespace:
    """`warnings` in the result names those of text-generation-webui's flags that were ignored."""
    arguments, warnings = translate(arguments, flag_names(registry))
    return _parser(registry).parse_args(arguments, argparse.Namespace(warnings=warnings))


def flag_names(registry: Registry) -> frozenset[str]:
    """Those that the server takes."""
    return frozenset(_parser(registry)._option_string_actions)  # argparse has no public way to list them.


def _parser(registry: Registry) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gramarye",
        description="A web UI and OpenAI-compatible server for local language models whose output obeys a grammar.",
        allow_abbrev=False,
    )
    _add_common_flags(parser)
    parser.set_defaults(
        verbose=False, user_data_dir=default_user_data_dir(), model_dir=None, lora_dir=None, loader=None
    )
    _add_model_flags(parser.add_argument_group("models"))
    _add_load_flags(parser.add_argument_group("loading"), registry)
    _add_server_flags(parser.add_argument_group("server"))
    add_access_flags(parser.add_argument_group("access"))
    add_cluster_flags(parser)
    commands = parser.add_subparsers(dest="command", title="subcommands (with none, the server starts)")
    _add_convert(
        commands.add_parser("convert", help="Write a Llama, Mistral or Qwen2 model, or a LoRA, as a GGUF file.")
    )
    download = commands.add_parser("download", help="Fetch a model, and only the files that it needs.")
    _add_common_flags(download)
    download.add_argument("model", help="A Hugging Face id, id:quant, a pasted link, or a URL such as s3://bucket/key.")
    _add_option(download, TRUST_REMOTE_CODE, "")
    inspect = commands.add_parser("inspect", help="Say what a model is and whether it can load, without loading it.")
    _add_common_flags(inspect)
    inspect.add_argument("model", help="A folder, a GGUF file, a name in the models folder or a downloaded id.")
    inspect.add_argument("--json", action="store_true", help="Print the report as JSON.")
    _add_load_flags(inspect.add_argument_group("loading"), registry)
    grammar = commands.add_parser("grammar", help="Work with a grammar file.").add_subparsers(
        required=True, dest="action"
    )
    _add_grammar_check(grammar.add_parser("check", help="Report its errors and warnings; needs no model."))
    _add_import(commands.add_parser("import", help="Bring over a text-generation-webui installation."))
    extract = commands.add_parser("extract", help="Turn each row of a table, or each file of a folder, into a record.")
    _add_common_flags(extract)
    add_extract_flags(extract)
    add_cluster_flags(extract)
    _add_load_flags(extract.add_argument_group("loading"), registry)
    return parser


def models_dir(flags: argparse.Namespace) -> Path:
    return Path(flags.model_dir or UserData(flags.user_data_dir).models)


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    """With no defaults of their own, so that they work before and after a subcommand."""
    unset = argparse.SUPPRESS
    parser.add_argument("--user-data-dir", type=path, default=unset, help="Where your models and grammars are kept.")
    parser.add_argument("--model-dir", type=path, default=unset, help="The models folder, if not in the data folder.")
    parser.add_argument("--verbose", action="store_true", default=unset, help="Show tracebacks and back ends' logs.")


def _add_load_flags(group: Any, registry: Registry) -> None:
    """With no defaults, so that a model's saved settings count wherever no flag was given."""
    names, unset = ", ".join(spec.name for spec in registry.specs), argparse.SUPPRESS
    group.add_argument("--loader", default=unset, help=f"{names}; by default, the first that fits.")
    group.add_argument("--lora", nargs="+", action="extend", default=unset, help="Adapters to apply to --model.")
    group.add_argument("--lora-dir", type=path, default=unset, help="The adapters folder, if not in the data folder.")
    group.add_argument(
        "--chat-template-file",
        metavar="FILE",
        type=path,
        default=unset,
        help="A Jinja or YAML file whose template replaces --model's own.",
    )
    for option in reversed(declared_options(registry).values()):
        users = [spec.name for spec in registry.specs if option.name in (own.name for own in spec.options)]
        _add_option(group, option, "" if option in COMMON_OPTIONS else f" [{', '.join(users)}]")


def _add_model_flags(group: Any) -> None:
    group.add_argument(
        "--model", help="A folder, a GGUF file, a name in the models folder, a Hugging Face id or a URL."
    )
    group.add_argument("--embedding-model", metavar="MODEL", help="A further model, for embedding requests.")
    group.add_argument("--also-load", metavar="MODEL", nargs="+", action="extend", default=[], help="Further models.")
    group.add_argument(
        "--alias",
        metavar="NAME[=MODEL]",
        action="append",
        default=[],
        help="A further name for a model, by default the main one; may be given several times.",
    )
    group.add_argument("--save-settings", action="store_true", help="Keep the loading flags as --model's settings.")
    group.add_argument(
        "--idle-timeout",
        metavar="MINUTES",
        type=within(0, 10**6, float),
        default=0,
        help="Free an unused model's memory after this long; the next request loads it again.",
    )
    group.add_argument(
        "--drain-timeout",
        metavar="SECONDS",
        type=within(0, 86400, float),
        default=30,
        help="How long running replies may hold up a switch or an unload (default 30).",
    )
    group.add_argument(
        "--stall-timeout",
        type=within(1, 86400),
        default=60,
        help="Seconds beyond a step's expected time after which the worker is restarted (default 60).",
    )


def _add_server_flags(group: Any) -> None:
    group.add_argument("--listen", action="store_true", help="Accept other machines, with a login.")
    group.add_argument("--listen-host", help="The address to bind (default 127.0.0.1, or 0.0.0.0 with --listen).")
    group.add_argument("--listen-port", type=within(0, 65535), default=7860, help="Default 7860; 0 picks a free one.")
    group.add_argument("--nowebui", action="store_true", help="Serve only the API.")
    group.add_argument("--api", action="store_true", help="Serve the API, without the page, on --api-port as well.")
    group.add_argument("--api-port", type=within(0, 65535), help="Default 5000; 0 picks a free one. Implies --api.")
    group.add_argument(
        "--max-queue",
        metavar="N",
        type=within(1, 10**6),
        default=512,
        help="Requests that may wait or run at once; further ones are refused (default 512).",
    )
    group.add_argument(
        "--max-user-queue",
        metavar="N",
        type=within(1, 10**6),
        default=64,
        help="The same for each user but the owner (default 64).",
    )
    group.add_argument(
        "--extensions",
        metavar="NAME",
        nargs="+",
        action="extend",
        default=[],
        help="Extensions to run, in this order and before those that are switched on in the page.",
    )
    group.add_argument("--auto-launch", action="store_true", help="Open the page in a browser.")


def _add_convert(parser: argparse.ArgumentParser) -> None:
    _add_common_flags(parser)
    parser.add_argument("model", help="A folder, a name in the models folder or a Hugging Face id.")
    parser.add_argument("--quant", type=str.lower, choices=("f16", "q8_0", "q4_k_m"), default="q8_0")
    parser.add_argument("--out", type=path, help="The file to write; by default, one in the models folder.")
    parser.add_argument("--force", action="store_true", help="Replace the file if it exists.")


def _add_grammar_check(parser: argparse.ArgumentParser) -> None:
    _add_common_flags(parser)
    parser.add_argument("file", type=Path)
    parser.add_argument("--format", choices=[kind.value for kind in ConstraintKind], help="By default it is detected.")
    parser.add_argument("--text", action="append", default=[], help="A text to judge; may be given several times.")
    parser.add_argument("--examples", type=within(0, 50), default=0, help="Print this many random sentences.")
    parser.add_argument("--indent", action="store_true", help="For a schema: allow indented JSON.")


def _add_import(parser: argparse.ArgumentParser) -> None:
    _add_common_flags(parser)
    parser.add_argument("folder", type=path, help="The installation, or its user_data folder. It is never changed.")
    parser.add_argument("--lora-dir", type=path, default=argparse.SUPPRESS, help="The adapters folder to link into.")
    parser.add_argument("--dry-run", action="store_true", help="List what would be brought, and write nothing.")
    parser.add_argument("--restore", action="store_true", help="Bring again what you have removed since an import.")


def _add_option(parser: Any, option: LoaderOption, users: str) -> None:
    kinds: dict[type, dict[str, Any]] = {
        bool: {"action": "store_true"},
        int: {"type": within(*option.limits), "metavar": "N"},
        str: {"choices": option.choices or None},
    }
    parser.add_argument(
        f"--{option.name.replace('_', '-')}",
        *option.flag_aliases,
        default=argparse.SUPPRESS,
        help=f"{option.help}{users}".replace("%", "%%"),
        **kinds[type(option.default)],
    )
