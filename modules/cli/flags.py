"""The command line. It imports nothing heavy, so that --help is instant."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from loaders.registry import Registry
from modules.contracts.constraints import ConstraintKind
from modules.contracts.loader import DEFAULT_CONTEXT_LENGTH, LoaderOption, LoadSettings
from modules.store.paths import UserData, default_user_data_dir


def parse_arguments(arguments: Sequence[str], registry: Registry) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gramarye",
        description="A web UI and OpenAI-compatible server for local language models whose output obeys a grammar.",
        allow_abbrev=False,
    )
    _add_common_flags(parser)
    parser.set_defaults(verbose=False, user_data_dir=default_user_data_dir(), model_dir=None)
    _add_model_flags(parser.add_argument_group("model"), registry)
    _add_server_flags(parser.add_argument_group("server"))
    for option, names in _loader_options(registry).items():
        _add_loader_option(parser, option, names)
    commands = parser.add_subparsers(dest="command", title="subcommands (with none, the server starts)")
    _add_convert(
        commands.add_parser("convert", help="Write a Llama, Mistral or Qwen2 model, or a LoRA, as a GGUF file.")
    )
    download = commands.add_parser("download", help="Fetch a model, and only the files that it needs.")
    _add_common_flags(download)
    download.add_argument("model", help="A Hugging Face id, id:quant, a pasted link, or a URL such as s3://bucket/key.")
    inspect = commands.add_parser("inspect", help="Say what a model is and whether it can load, without loading it.")
    _add_common_flags(inspect)
    inspect.add_argument("model", help="A folder, a GGUF file, a name in the models folder or a downloaded id.")
    inspect.add_argument("--json", action="store_true", help="Print the report as JSON.")
    grammar = commands.add_parser("grammar", help="Work with a grammar file.").add_subparsers(
        required=True, dest="action"
    )
    _add_grammar_check(grammar.add_parser("check", help="Report its errors and warnings; needs no model."))
    return parser.parse_args(arguments)


def models_dir(flags: argparse.Namespace) -> Path:
    return Path(flags.model_dir or UserData(flags.user_data_dir).models)


def load_settings(flags: argparse.Namespace, registry: Registry) -> LoadSettings:
    options = {option.name: getattr(flags, option.name) for option in _loader_options(registry)}
    return LoadSettings(flags.ctx_size, flags.parallel, flags.threads, options)


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    """With no defaults of their own, so that they work before and after a subcommand."""
    unset = argparse.SUPPRESS
    parser.add_argument("--user-data-dir", type=_path, default=unset, help="Where your models and grammars are kept.")
    parser.add_argument("--model-dir", type=_path, default=unset, help="The models folder, if not in the data folder.")
    parser.add_argument("--verbose", action="store_true", default=unset, help="Show tracebacks and back ends' logs.")


def _add_model_flags(group: Any, registry: Registry) -> None:
    group.add_argument("--model", help="A folder, a GGUF file, a name in the models folder or a Hugging Face id.")
    group.add_argument(
        "--loader", help=f"{', '.join(spec.name for spec in registry.specs)}; by default, the first that fits."
    )
    group.add_argument(
        "--ctx-size",
        "--n_ctx",
        "--max_seq_len",
        type=_within(0, 2**24),
        default=0,
        help=f"Tokens of context, at most the model's own; 0 means {DEFAULT_CONTEXT_LENGTH}.",
    )
    group.add_argument("--parallel", type=_within(1, 256), default=4, help="Replies written at once (default 4).")
    group.add_argument("--threads", type=_within(0, 1024), default=0, help="CPU threads; 0 is automatic.")
    group.add_argument(
        "--stall-timeout",
        type=_within(1, 86400),
        default=60,
        help="Seconds beyond a step's expected time after which the worker is restarted (default 60).",
    )


def _add_server_flags(group: Any) -> None:
    group.add_argument("--listen", action="store_true", help="Accept other machines. There is no login.")
    group.add_argument("--listen-host", help="The address to bind (default 127.0.0.1, or 0.0.0.0 with --listen).")
    group.add_argument("--listen-port", type=_within(0, 65535), default=7860, help="Default 7860; 0 picks a free one.")
    group.add_argument("--nowebui", action="store_true", help="Serve only the API.")
    group.add_argument("--auto-launch", action="store_true", help="Open the page in a browser.")


def _add_convert(parser: argparse.ArgumentParser) -> None:
    _add_common_flags(parser)
    parser.add_argument("model", help="A folder, a name in the models folder or a Hugging Face id.")
    parser.add_argument("--quant", type=str.lower, choices=("f16", "q8_0", "q4_k_m"), default="q8_0")
    parser.add_argument("--out", type=_path, help="The file to write; by default, one in the models folder.")
    parser.add_argument("--force", action="store_true", help="Replace the file if it exists.")


def _add_grammar_check(parser: argparse.ArgumentParser) -> None:
    _add_common_flags(parser)
    parser.add_argument("file", type=Path)
    parser.add_argument("--format", choices=[kind.value for kind in ConstraintKind], help="By default it is detected.")
    parser.add_argument("--text", action="append", default=[], help="A text to judge; may be given several times.")
    parser.add_argument("--examples", type=_within(0, 50), default=0, help="Print this many random sentences.")
    parser.add_argument("--indent", action="store_true", help="For a schema: allow indented JSON.")


def _loader_options(registry: Registry) -> dict[LoaderOption, list[str]]:
    users: dict[LoaderOption, list[str]] = {}
    for spec in registry.specs:
        for option in spec.options:
            users.setdefault(option, []).append(spec.name)
    return users


def _add_loader_option(parser: argparse.ArgumentParser, option: LoaderOption, loader_names: list[str]) -> None:
    kind: dict[str, Any] = {"type": type(option.default), "choices": option.choices or None}
    parser.add_argument(
        f"--{option.name.replace('_', '-')}",
        *option.flag_aliases,
        default=option.default,
        help=f"{option.help} [{', '.join(loader_names)}]",
        **({"action": "store_true"} if isinstance(option.default, bool) else kind),
    )


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _within(low: int, high: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return int(text)

    return whole_number
