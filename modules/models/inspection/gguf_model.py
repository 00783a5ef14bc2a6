"""Inspects a GGUF model with all its shards, and works out the size of the KV cache that llama.cpp gives it."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType, LlamaFileType, PoolingType

from loaders.registry import package_version
from modules.contracts.generation import ChatFormat
from modules.contracts.loader import Footprint, LoaderSpec, LoadSettings, Purpose
from modules.models.inspection.adapters import AdapterBase, adapter_as_model
from modules.models.inspection.files import is_present
from modules.models.inspection.gguf_header import TOKENS_KEY, GgufHeader, GgufTensor, read_gguf
from modules.models.inspection.libraries import UPGRADE_LLAMA_CPP, llama_cpp_support
from modules.models.inspection.projector import check_projector
from modules.models.inspection.report import ReportBuilder, StopToken, invalid, missing_shards, unsupported, wrong_kind
from modules.models.inspection.tokenizer import END_OF_TURN_NAMES, TOOL_TOKEN_START, record_vocabulary
from modules.models.locate import GGUF_SHARD

_MAX_LAYERS = 1024  # More than llama.cpp takes; a damaged header may claim billions.
_KV_VALUE_BYTES = 2
_STATE_VALUE_BYTES = 4  # Recurrent state is float32, whatever the KV cache's type.

_TYPE_NAMES = {member.value: member.name for member in GGMLQuantizationType}
_FILE_TYPE_NAMES = {member.value: member.name.partition("_")[2] for member in LlamaFileType}
_PLAIN_TYPES = ("F32", "F16", "BF16")
_OTHER_KINDS = {
    "an encoder-decoder model": ("t5",),
    "a text diffusion model": ("dream", "llada", "llada-moe", "rnd1"),
    "a diffusion model for images or video": ("flux", "sd1", "sd3", "sdxl", "wan", "ltxv", "hyvid", "qwen_image"),
    "a speech model": ("whisper", "wavtokenizer-dec"),
    "a control vector": ("controlvector",),
}


@dataclass(frozen=True)
class _WindowPattern:
    """One layer in each `period` attends to the whole context, and the others to a window."""

    period: int
    is_full_first: bool = False
    default_length: int = 0
    fixed_length: int = 0  # llama.cpp uses this, whatever length the metadata gives.


# What llama.cpp assumes where the metadata does not list the layers. Other architectures get a full KV cache.
_WINDOW_PATTERNS = {
    "afmoe": _WindowPattern(4),
    "cohere2": _WindowPattern(4),
    "cohere2moe": _WindowPattern(4, is_full_first=True),
    "exaone-moe": _WindowPattern(4),
    "exaone4": _WindowPattern(4, default_length=4096),
    "gemma2": _WindowPattern(2, default_length=4096),
    "gemma3": _WindowPattern(6),
    "gemma3n": _WindowPattern(5),
    "gpt-oss": _WindowPattern(2),
    "laguna": _WindowPattern(4, is_full_first=True),
    "lfm2": _WindowPattern(0),
    "limite": _WindowPattern(4),
    "llama4": _WindowPattern(4, default_length=8192, fixed_length=8192),
    "mellum": _WindowPattern(4),
    "muse-glimmer": _WindowPattern(4),
    "olmo2": _WindowPattern(4),
    "plamo3": _WindowPattern(8),
    "ricursive": _WindowPattern(5),
    "smallthinker": _WindowPattern(4, is_full_first=True, fixed_length=4096),
}
_DEFAULT_ATTENTION_INTERVALS = {"qwen3next": 4, "qwen35": 4, "qwen35moe": 4}
_ATTENTION_AND_STATE_IN_EACH_LAYER = ("falcon-h1",)
_EXAONE4_WINDOWED_DEPTH = 64  # The smaller EXAONE 4 has no window.
_GEMMA3N_CACHED_LAYERS = 20


class GgufInspection:
    """Reads the headers into the report when it is created. `check_for` then adds the checks of one loader."""

    def __init__(self, path: Path, builder: ReportBuilder) -> None:
        self._path, self._builder = path, builder
        if not is_present(path) and (match := GGUF_SHARD.fullmatch(path.name)):
            builder.record(format="gguf")
            _shard_paths(path.parent, match)
        self._header = header = read_gguf(path)
        self._tensors: dict[str, GgufTensor] = dict(header.tensors)
        self._weight_bytes = path.stat().st_size
        builder.record(format="gguf", architecture=header.architecture)
        builder.record(context_length=header.number("{arch}.context_length") or None)
        with builder.step():
            header.require_complete()
            self._read_later_shards()
        builder.record(quantization=self._quantization(), footprint=self._footprint())
        self.is_text_model = False
        with builder.step():
            builder.record(purpose=self._purpose())
            self.is_text_model = True
            self._require_known_architecture()
            self._read_vocabulary()

    def as_base(self) -> AdapterBase:
        return AdapterBase("gguf", self._header.architecture, {name: t.shape for name, t in self._tensors.items()})

    def check_for(self, spec: LoaderSpec, settings: LoadSettings) -> None:
        if "llama-cpp-python" not in spec.packages:
            return
        if self._builder.report.purpose == "generation":
            check_projector(self._header, settings, self._builder)
        support = llama_cpp_support(self._header.architecture or "")
        for type_id in sorted({tensor.type_id for tensor in self._tensors.values()}):
            start = f"{self._path} has weights of quantization type {type_id}, which {_installed_llama_cpp()}"
            if support and type_id >= support.num_tensor_types:
                raise unsupported(f"{start} does not know. Download a common one, such as Q4_K_M.")
            if type_id < max(_TYPE_NAMES) and type_id not in _TYPE_NAMES:
                raise unsupported(f"{start} no longer reads. Download a common one, such as Q4_0 or Q4_K_M.")

    def _read_later_shards(self) -> None:
        match = GGUF_SHARD.fullmatch(self._path.name)
        count = self._header.number("split.count")
        if count is None:
            count = int(match["count"]) if match else 1
        if count <= 1:
            return
        if not match or int(match["count"]) != count or self._header.number("split.no"):
            number = (self._header.number("split.no") or 0) + 1
            raise invalid(
                f"{self._path} is shard {number} of {count}, but its name does not say so. Put all the shards in one "
                f"folder under their own names, which end as in -{number:05d}-of-{count:05d}.gguf."
            )
        for number, path in enumerate(_shard_paths(self._path.parent, match)[1:], start=1):
            shard = read_gguf(path)
            shard.require_complete()
            if shard.number("split.no") not in (None, number):
                raise invalid(f"{path} holds another shard than its name says. Download it again.")
            self._tensors |= shard.tensors
            self._weight_bytes += path.stat().st_size
        if (expected := self._header.number("split.tensors.count")) not in (None, len(self._tensors)):
            message = f"The shards of {self._path} hold {len(self._tensors)} tensors where {expected} are expected"
            raise invalid(f"{message}, so they come from different uploads. Download them all again.")

    def _purpose(self) -> Purpose:
        header, architecture = self._header, self._header.architecture
        if header.text("general.type") == "adapter" or header.text("adapter.type"):
            base = header.text("general.base_model.0.name") or header.text("general.base_model.0.repo_url")
            raise adapter_as_model(self._path, base)
        if architecture == "clip" or header.text("general.type") == "mmproj":
            message = f"{self._path} is an mmproj file: the image or sound encoder of a model, not the model."
            raise unsupported(f"{message} Name the larger GGUF file from the same repository, which then uses it.")
        if header.text("general.type") == "imatrix":
            raise wrong_kind(self._path, "an importance matrix, which is used to quantize a model")
        for kind, architectures in _OTHER_KINDS.items():
            if architecture in architectures:
                raise wrong_kind(self._path, f"{kind} ({architecture})")
        pooling = header.number("{arch}.pooling_type")
        if pooling == PoolingType.RANK or "cls.output.weight" in self._tensors:
            raise wrong_kind(self._path, f"a reranker or classifier ({architecture})")
        if not architecture:
            raise invalid(f"{self._path} names no architecture, so it is not a model. Download another GGUF.")
        is_encoder = header.number("{arch}.attention.causal") == 0 or architecture == "t5encoder"
        return "embedding" if is_encoder or (pooling or 0) > 0 else "generation"

    def _require_known_architecture(self) -> None:
        architecture = self._header.architecture or ""
        if (support := llama_cpp_support(architecture)) and not support.knows_architecture:
            doubt = "" if TOKENS_KEY in self._header.metadata else " It has no vocabulary, so it may not be for text."
            message = (
                f"{self._path} has the architecture {architecture!r}, which is too new for {_installed_llama_cpp()}."
            )
            raise unsupported(f"{message}{doubt} {UPGRADE_LLAMA_CPP}")

    def _read_vocabulary(self) -> None:
        header = self._header
        tokens = header.metadata.get(TOKENS_KEY)
        if not isinstance(tokens, list) or not tokens or not isinstance(tokens[0], bytes):
            message = f"{self._path} ({header.architecture}) holds no vocabulary, so it cannot read or write text."
            raise invalid(f"{message} Download a GGUF of a language model.")
        template = header.text("tokenizer.chat_template")
        stop_ids = [header.number(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        names = [name.encode() for name in END_OF_TURN_NAMES if name in (template or "")]
        stop_ids += [tokens.index(name) for name in names if name in tokens]
        stops = [
            StopToken(i, tokens[i].decode(errors="replace") if i < len(tokens) else None)
            for i in dict.fromkeys(stop_ids)
            if i is not None and i >= 0
        ]
        record_vocabulary(
            self._builder, "GGUF metadata" if template else None, self._chat_format(tokens), stops, len(tokens)
        )
        if not self._tensors and not header.number("split.count"):
            raise invalid(f"{self._path} holds a vocabulary but no weights. Download a GGUF of the whole model.")
        embedding = self._tensors.get("token_embd.weight")
        if embedding and len(embedding.shape) == 2 and embedding.shape[0] != len(tokens):
            raise invalid(
                f"{self._path} has {len(tokens)} tokens but {embedding.shape[0]} embeddings, so its tokenizer and "
                "weights come from different models. Convert it again with the right tokenizer, or take another GGUF."
            )

    def _chat_format(self, tokens: list[bytes]) -> ChatFormat:
        header, tool_start = self._header, TOOL_TOKEN_START.encode()
        ids = {name: header.number(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
        # Where the file names no such token, llama.cpp takes its tokenizer's usual one, so the variable is still set.
        pieces = {name: tokens[i] if i is not None and 0 <= i < len(tokens) else b"" for name, i in ids.items()}
        return ChatFormat(
            header.text("tokenizer.chat_template"),
            {name: piece.decode(errors="replace") for name, piece in pieces.items()},
            tool_template=header.text("tokenizer.chat_template.tool_use"),
            tool_tokens=tuple(token.decode(errors="replace") for token in tokens if token.startswith(tool_start)),
        )

    def _quantization(self) -> str | None:
        if declared := _FILE_TYPE_NAMES.get(self._header.number("general.file_type")):  # type: ignore[arg-type]
            return declared
        sizes = Counter[int]()
        for tensor in self._tensors.values():
            sizes[tensor.type_id] += math.prod(tensor.shape)
        return _TYPE_NAMES.get(sizes.most_common(1)[0][0]) if sizes else None

    def _footprint(self) -> Footprint:
        header, cache = self._header, _KvCacheSize(self._header)
        return Footprint(
            weight_bytes=max(self._weight_bytes, header.expected_bytes),
            num_parameters=sum(math.prod(tensor.shape) for tensor in self._tensors.values()),
            num_layers=header.number("{arch}.block_count") or 0,
            cache_bytes_per_token=cache.bytes_per_token,
            trained_length=header.number("{arch}.context_length") or None,
            is_quantized=self._quantization() not in _PLAIN_TYPES,
            window_length=cache.window_length,
            window_bytes_per_token=cache.window_bytes_per_token,
            state_bytes_per_slot=cache.state_bytes_per_slot,
        )


class _KvCacheSize:
    """The KV cache and the recurrent state that llama.cpp allocates for a model, from its metadata."""

    def __init__(self, header: GgufHeader) -> None:
        self._header = header
        # The layers for multi-token prediction come last, and are not run.
        self._num_layers = min(self._number("block_count") - self._number("nextn_predict_layers"), _MAX_LAYERS)
        self._heads = self._per_layer("attention.head_count") or [0] * self._num_layers
        self._kv_heads = self._per_layer("attention.head_count_kv") or self._heads
        self.window_length, is_windowed = self._windows()
        is_recurrent = self._recurrent_layers()
        has_both = header.architecture in _ATTENTION_AND_STATE_IN_EACH_LAYER
        cached = [layer for layer in range(self._num_layers_with_own_kv()) if has_both or not is_recurrent[layer]]
        sizes = {layer: self._kv_values(layer, is_windowed[layer]) * _KV_VALUE_BYTES for layer in cached}
        self.bytes_per_token = sum(sizes.values())
        self.window_bytes_per_token = sum(size for layer, size in sizes.items() if is_windowed[layer])
        self.state_bytes_per_slot = sum(is_recurrent) * self._state_values() * _STATE_VALUE_BYTES

    def _windows(self) -> tuple[int, list[bool]]:
        """The window's length, and which layers have it."""
        architecture = self._header.architecture or ""
        pattern = _WINDOW_PATTERNS.get(architecture)
        length = self._header.number("{arch}.attention.sliding_window")
        if pattern:
            length = pattern.default_length if length is None else length
            length = length and (pattern.fixed_length or length)
        given = self._header.metadata.get(f"{architecture}.attention.sliding_window_pattern")
        if length and (architecture != "exaone4" or self._num_layers == _EXAONE4_WINDOWED_DEPTH):
            if isinstance(given, list):
                return length, list(map(bool, self._per_layer("attention.sliding_window_pattern")))
            if pattern:
                period = given if isinstance(given, int) else pattern.period
                full_at = 0 if pattern.is_full_first else period - 1
                return length, [not period or layer % period != full_at for layer in range(self._num_layers)]
        return 0, [False] * self._num_layers

    def _recurrent_layers(self) -> list[bool]:
        architecture = self._header.architecture or ""
        if architecture in _ATTENTION_AND_STATE_IN_EACH_LAYER or self._number("wkv.head_size"):
            return [True] * self._num_layers
        if flags := self._per_layer("attention.recurrent_layers"):
            return list(map(bool, flags))
        if interval := self._number("full_attention_interval") or _DEFAULT_ATTENTION_INTERVALS.get(architecture):
            return [(layer + 1) % interval != 0 for layer in range(self._num_layers)]
        if architecture.startswith("nemotron_h") and (widths := self._per_layer("feed_forward_length")):
            return [not heads and not width for heads, width in zip(self._kv_heads, widths, strict=True)]
        return [not heads for heads in self._kv_heads]

    def _num_layers_with_own_kv(self) -> int:
        """The remaining layers read the KV cache of an earlier layer."""
        if self._header.architecture == "gemma3n":
            return min(self._num_layers, _GEMMA3N_CACHED_LAYERS)
        return self._num_layers - max(0, self._number("attention.shared_kv_layers"))

    def _kv_values(self, layer: int, is_windowed: bool) -> int:
        def head_width(part: str) -> int:
            own = self._number(f"attention.{part}_length_swa") if is_windowed else 0
            return own or self._number(f"attention.{part}_length") or usual_width

        if not (heads := self._kv_heads[layer]):
            return 0
        usual_width = self._number("embedding_length") // (self._heads[0] or max(*self._heads, 1))
        is_latent = self._number("attention.key_length_mla")  # With MLA, V is part of the cached K.
        indexer_width = 0 if is_windowed else self._number("attention.indexer.key_length")
        return heads * (head_width("key") + (0 if is_latent else head_width("value"))) + indexer_width

    def _state_values(self) -> int:
        """The number of values in one recurrent layer's state, with the last inputs of its convolution."""
        width, past_inputs = self._number("embedding_length"), max(0, self._number("ssm.conv_kernel") - 1)
        if head_size := self._number("wkv.head_size"):
            token_shifts = self._header.number("{arch}.token_shift_count")
            return width * ((2 if token_shifts is None else token_shifts) + head_size)
        if length := self._number("shortconv.l_cache"):
            return width * (length - 1)
        if head_size := self._number("kda.head_dim"):
            return max(self._heads, default=0) * head_size * (3 * (past_inputs or 3) + head_size)
        inner, state = self._number("ssm.inner_size"), self._number("ssm.state_size")
        return past_inputs * (inner + 2 * self._number("ssm.group_count") * state) + inner * state

    def _per_layer(self, key: str) -> list[int]:
        """A value for each layer, from a list or from one number for all. Empty if the key is missing."""
        value = self._header.metadata.get(f"{self._header.architecture}.{key}")
        if isinstance(value, list):
            return [item if isinstance(item, int) else 0 for item in value + [0] * self._num_layers][: self._num_layers]
        return [value] * self._num_layers if isinstance(value, int) else []

    def _number(self, key: str) -> int:
        return self._header.number(f"{{arch}}.{key}") or 0


def _installed_llama_cpp() -> str:
    return f"the installed llama.cpp (llama-cpp-python {package_version('llama-cpp-python')})"


def _shard_paths(folder: Path, name: re.Match[str]) -> list[Path]:
    count = int(name["count"])
    names = [f"{name['stem']}-{number:05d}-of-{name['count']}{name['suffix']}" for number in range(1, count + 1)]
    if missing := [shard for shard in names if not is_present(folder / shard)]:
        raise missing_shards(folder, missing, count)
    return [folder / shard for shard in names]
