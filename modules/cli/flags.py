"""The command line. It imports nothing heavy, so that --help is instant."""

import argparse
from argparse import SUPPRESS
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from loaders.registry import Registry
from loaders.specs import TRUST_REMOTE_CODE
from modules.compat.flags import translate
from modules.contracts.constraints import ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import LoaderOption
from modules.extraction.tables.table import MAX_HEADER_ROWS, QUOTES
from modules.models.settings import COMMON_OPTIONS, declared_options
from modules.serving.cluster.settings import LOCAL, MAX_REPLICAS, ClusterSettings, host_and_port
from modules.store.paths import UserData, default_user_data_dir

_FIELDS = {
    "ray_address": "address",
    "replicas": "num_replicas",
    "gpus_per_replica": "num_gpus",
    "cpus_per_replica": "num_cpus",
    "ray_timeout": "timeout_seconds",
}


# MERGED flag_types: Readers of flags' values.


def path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def within(low: int, high: int, kind: type[int | float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return kind(text)

    return number


# MERGED access_flags: The flags that say who may reach the server.


def add_access_flags(group: Any) -> None:
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    group.add_argument("--share", action="store_true", help="Open a public link to the page and the API.")
    group.add_argument("--public-api", dest="share", action="store_true", help="The same as --share.")
    group.add_argument("--gradio-auth", metavar="NAME:PASSWORD", nargs="+", help="Accounts. The first is the owner.")
    group.add_argument("--gradio-auth-path", metavar="FILE", type=Path, help="Accounts, one on each line.")
    group.add_argument(
        "--api-key", metavar="KEY", action="append", default=[], help="A key for the API; may be given several times."
    )
    group.add_argument("--admin-key", metavar="KEY", help="The owner's key. Without it, the first --api-key is that.")
    group.add_argument(
        "--guest-quota",
        metavar="MIB",
        type=within(1, 10**9),
        default=256,
        help="What each account but the owner's may store (default 256).",
    )
    group.add_argument("--no-auth", action="store_true", help="No login, though other machines can reach the server.")
    group.add_argument("--multi-user", action="store_true", help=SUPPRESS)  # Accounts are always kept apart.
    group.add_argument(
        "--allowed-hosts", metavar="HOST", help="Names of your own tunnel or proxy; * matches.", **several
    )
    group.add_argument("--allowed-origins", metavar="ORIGIN", help="Web pages that may call the API.", **several)
    group.add_argument("--ssl-certfile", metavar="FILE", type=Path, help="Serve HTTPS with this certificate.")
    group.add_argument("--ssl-keyfile", metavar="FILE", type=Path, help="Its key, if that is in a file of its own.")
    group.add_argument("--subpath", default="", help="The path under which a proxy serves it, such as /llm.")


# MERGED cluster_flags: The flags that run models on Ray Serve.


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    """With no defaults of their own, so that they work before and after a subcommand."""
    group = parser.add_argument_group("Ray Serve")

    def add(name: str, metavar: str, kind: Any, meaning: str) -> None:
        group.add_argument(name, metavar=metavar, type=kind, default=argparse.SUPPRESS, help=meaning)

    add("--ray-address", "ADDRESS", _address, f"A Ray cluster's HOST:PORT, or {LOCAL} to start one for this run.")
    add("--replicas", "N", within(1, MAX_REPLICAS), f"Copies of each model (default 1). Alone, it means {LOCAL}.")
    add("--gpus-per-replica", "N", _gpus, "A whole number, or a share such as 0.5 (default 0).")
    add("--cpus-per-replica", "N", within(1, 1024), "Cores to reserve and, without --threads, to use.")
    add("--ray-timeout", "SECONDS", within(1, 86400), "How long to wait for resources or a replica (default 60).")


def cluster_settings(flags: argparse.Namespace) -> ClusterSettings | None:
    """None where the models run without Ray."""
    given = [name for name in _FIELDS if name in flags]
    if given and not {"ray_address", "replicas"} & set(given):
        message = f"--{given[0].replace('_', '-')} is for Ray Serve. Add --replicas N or --ray-address ADDRESS."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    return ClusterSettings(**{_FIELDS[name]: getattr(flags, name) for name in given}) if given else None


def _address(text: str) -> str:
    if text != LOCAL and not host_and_port(text):
        raise argparse.ArgumentTypeError(f"must be {LOCAL}, or the head node's HOST:PORT, such as 10.0.0.5:6379")
    return text


def _gpus(text: str) -> float:
    if (number := within(0, 64, float)(text)) > 1 and not number.is_integer():
        raise argparse.ArgumentTypeError("must be a whole number, or a share below 1")
    return number


# MERGED extract_flags: The flags of the extract subcommand.


def add_extract_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=path, help="A CSV, TSV, XLSX, XLS, ODS, JSON or JSON Lines file, or a folder of text files.")
    add("--model", default=argparse.SUPPRESS, help="As for the server; by default, the one that it loaded last.")
    add("--prompt", required=True, help='With columns in braces: "Sum up: {text}". A folder has {file} and {text}.')
    add("--system", default="", help="A system message for every row.")
    constraint = parser.add_mutually_exclusive_group(required=True)
    constraint.add_argument("--schema", metavar="FILE", type=path, help="A JSON Schema for each record.")
    constraint.add_argument("--grammar", metavar="FILE", type=path, help="GBNF, Lark, a regex or a list of choices.")
    add("--format", choices=[kind.value for kind in ConstraintKind], help="Of --grammar; by default it is detected.")
    add("--out", metavar="FILE", type=path, required=True, help="A .jsonl, .csv, .tsv or .xlsx file.")
    add("--limit", metavar="N", type=within(1, 10**12), help="Stop after the first N rows; a later run goes on.")
    add("--restart", action="store_true", help="Replace what is in --out, instead of going on from it.")
    add("--preset", default="Greedy", help="The samplers (default Greedy).")
    add("--max-tokens", metavar="N", type=within(1, 2**24), default=1024, help="For each row (default 1024).")
    add("--finish-in-budget", action="store_true", help="Close a record early rather than fail at --max-tokens.")
    reading = parser.add_argument_group("reading the input (by default each is found out)")
    reading.add_argument("--encoding", help="Such as utf-8, cp1252 or shift_jis.")
    reading.add_argument("--delimiter", help="One character, or tab.")
    reading.add_argument("--quotes", choices=QUOTES, help="How a CSV file writes quotation marks.")
    reading.add_argument("--sheet", help="The name of a workbook's sheet.")
    reading.add_argument("--header-row", metavar="N", type=within(1, 10**6), help="Where the columns' names are.")
    reading.add_argument("--header-rows", metavar="N", type=within(1, MAX_HEADER_ROWS), help="How many rows they take.")
    reading.add_argument("--no-header", action="store_true", help="The columns are {column 1}, {column 2} and so on.")


# MERGED flags: The command line. It imports nothing heavy, so that --help is instant.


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
