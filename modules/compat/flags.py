"""text-generation-webui's flags that have another spelling here, or no use. It imports nothing heavy."""

import logging
import re
from argparse import SUPPRESS, Namespace
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from modules.contracts.errors import ErrorCode, GramaryeError

logger = logging.getLogger(__name__)

# Each entry is a reason, the flags that take no value, and the flags that take one. _ is read as -.
_UNUSED = (
    (
        "memory is divided up by itself, or by --gpu-memory, --gpu-split and --gpu-layers",
        "auto-devices autosplit disk row-split no-offload-kqv no-kv-offload cpu-moe deepspeed",
        "disk-cache-dir tensor-split split-mode fit-target tp-backend nvme-offload-dir local-rank",
    ),
    (
        "each loader picks its own kernels, batches and caches",
        "flash-attn no-flash-attn tensorcores no-xformers xformers no-sdpa sdp-attention use-flash-attention-2"
        " use-eager-attention no-mul-mat-q no-mmap mlock numa logits-all cfg-cache no-cache no-use-fast streaming-llm"
        " torch-compile force-safetensors triton no-inject-fused-mlp no-inject-fused-attention no-use-cuda-fp16"
        " disable-exllama disable-exllamav2 cpp-runner ik",
        "attn-implementation n-batch batch-size ubatch-size threads-batch cache-capacity attention-sink-size"
        " extra-flags hqq-backend tokenizer-dir",
    ),
    (
        "the model's own files settle that",
        "desc-act monkey-patch",
        "alpha-value rope-freq-base compress-pos-emb wbits groupsize model-type checkpoint num-experts-per-token",
    ),
    ("--dtype sets the type to compute in", "", "compute-dtype"),
    (
        "drafts find their own kind and length, and a draft model runs where the main model does",
        "",
        "draft-max draft-min draft-p-min spec-draft-n-max spec-draft-n-min spec-draft-p-min gpu-layers-draft"
        " n-gpu-layers-draft device-draft ctx-size-draft spec-type spec-ngram-size-n spec-ngram-size-m"
        " spec-ngram-min-hits",
    ),
    (
        "images are not made, and a model's own files say how it reads them",
        "image-cpu-offload image-compile",
        "multimodal-pipeline image-model image-model-dir image-dtype image-attn-backend image-quant",
    ),
    ("choose that on the page, which remembers it", "model-menu chat-buttons chat notebook no-stream", "character"),
    ("the import subcommand brings your settings over", "", "settings"),
    ("--listen-host sets the address", "api-enable-ipv6 api-disable-ipv4", ""),
    ("run your named tunnel yourself, and give its name to --allowed-hosts", "", "public-api-id"),
    ("it has no use here", "portable old-colors", ""),
    (
        "set samplers on the page, in a preset or in the request",
        "do-sample no-do-sample dynamic-temperature no-dynamic-temperature temperature-last no-temperature-last"
        " enable-thinking no-enable-thinking preserve-thinking no-preserve-thinking",
        "temperature dynatemp-low dynatemp-high dynatemp-exponent smoothing-factor smoothing-curve top-p top-k min-p"
        " top-n-sigma typical-p tfs top-a epsilon-cutoff eta-cutoff xtc-threshold xtc-probability adaptive-target"
        " adaptive-decay repetition-penalty presence-penalty frequency-penalty repetition-penalty-range"
        " encoder-repetition-penalty no-repeat-ngram-size dry-multiplier dry-base dry-allowed-length"
        " dry-sequence-breakers penalty-alpha guidance-scale mirostat-mode mirostat-tau mirostat-eta sampler-priority"
        " reasoning-effort",
    ),
)
_RESPELLED = {"cache-8bit": ("--cache-type", "q8"), "cache-4bit": ("--cache-type", "q4")}
_MISSING_LOADERS = re.compile(r"hqq|tensor?r?t(llm)?|exllama(hf)?|gptqforllama|autoawq|ctransformers|quip")
_FLAG = re.compile(r"--[A-Za-z][\w-]*(=.*)?", re.DOTALL)
_SIZE = re.compile(r"(\d{1,9}(?:\.\d+)?)(GiB|GB|MiB|MB)?", re.IGNORECASE)


class TranslatedFlags(NamedTuple):
    arguments: list[str]
    warnings: list[str]


def translate(arguments: Sequence[str], own_flags: Collection[str]) -> TranslatedFlags:
    """Respells or drops text-generation-webui's flags. All else is passed on unchanged, so that a typo still fails."""
    result = TranslatedFlags([], [])
    for group in by_flag(arguments):
        flag, values = name_and_values(group)
        plain = flag.removeprefix("--").replace("_", "-") if flag.startswith("--") else ""
        if flag in ("--gpu-memory", "--cpu-memory") and values and all(map(_SIZE.fullmatch, values)):
            result.arguments.extend([flag, ",".join(map(in_gibibytes, values))])
        elif flag == "--loader" and values and _MISSING_LOADERS.fullmatch(re.sub("[^a-z0-9]", "", values[0].lower())):
            result.warnings.append(f"--loader {values[0]} is ignored: the first loader that fits is used.")
            result.arguments.extend(values[1:])
        elif flag in own_flags:  # A plugin's loader may have a use for it.
            result.arguments.extend(group)
        elif plain in _RESPELLED:
            result.arguments.extend([*_RESPELLED[plain], *values])
        elif found := _why_unused(plain):
            result.warnings.append(f"{flag} is ignored: {found[0]}.")
            result.arguments.extend(values[found[1] :])
        else:
            result.arguments.extend(group)
    return result


def add_access_flags(add: Callable[..., None]) -> None:
    """These flags control who may use the server, so they are parsed and never ignored."""
    add("--public-api", dest="share", action="store_true", help="The same as --share.")
    add("--multi-user", action="store_true", help=SUPPRESS)


def check_multi_user(flags: Namespace) -> None:
    """Whoever gives --multi-user expects users to be kept apart, and here only accounts do that."""
    if flags.multi_user and flags.no_auth:
        message = "--no-auth makes everyone the owner, so it cannot go with --multi-user."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message)
    if flags.multi_user:
        logger.warning("--multi-user does nothing. Give each person an account with --gradio-auth to keep them apart.")


def by_flag(arguments: Sequence[str]) -> list[list[str]]:
    """Each flag with the words that follow it."""
    groups: list[list[str]] = []
    for argument in arguments:
        is_passed_through = groups[-1:] == [["--extra-flags"]]  # Its value is llama.cpp's flags.
        if not groups or (_FLAG.fullmatch(argument) and not is_passed_through):
            groups.append([])
        groups[-1].append(argument)
    return groups


def name_and_values(group: Sequence[str]) -> tuple[str, list[str]]:
    flag, equals, value = group[0].partition("=")
    return flag, [value] * bool(equals) + list(group[1:])


def in_gibibytes(size: str) -> str:
    """Reads 10, 10GiB or 3500MiB. Other text is left for the loader to refuse."""
    if not (match := _SIZE.fullmatch(size)):
        return size
    return f"{float(match[1]) / 1024:.4g}" if (match[2] or "").lower().startswith("m") else match[1]


def _why_unused(name: str) -> tuple[str, int] | None:
    """The reason, and how many values the flag takes."""
    for reason, *lists in _UNUSED:
        for num_values, names in enumerate(lists):
            if name in names.split():
                return reason, num_values
    return None
