"""The KV cache and the recurrent state that llama.cpp allocates for a GGUF model, from its metadata."""

from dataclasses import dataclass

from modules.catalog.inspection.gguf_header import GgufHeader

_MAX_LAYERS = 1024  # More than llama.cpp takes; a damaged header may claim billions.
_KV_VALUE_BYTES = 2
_STATE_VALUE_BYTES = 4  # Whatever the cache's type.


@dataclass(frozen=True)
class _WindowPattern:
    """One layer in each `period` attends to the whole context, and the others to a window."""

    period: int
    is_full_first: bool = False
    default_length: int = 0
    fixed_length: int = 0  # llama.cpp takes this one, whatever length the metadata gives.


# What llama.cpp assumes where the metadata does not list the layers. Other architectures keep whole caches.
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
_EXAONE4_WINDOWED_DEPTH = 64  # Its smaller size has no window.
_GEMMA3N_CACHED_LAYERS = 20


class GgufCache:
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
        if listed := self._per_layer("attention.recurrent_layers"):
            return list(map(bool, listed))
        if interval := self._number("full_attention_interval") or _DEFAULT_ATTENTION_INTERVALS.get(architecture):
            return [(layer + 1) % interval != 0 for layer in range(self._num_layers)]
        if architecture.startswith("nemotron_h") and (widths := self._per_layer("feed_forward_length")):
            return [not heads and not width for heads, width in zip(self._kv_heads, widths, strict=True)]
        return [not heads for heads in self._kv_heads]

    def _num_layers_with_own_kv(self) -> int:
        """The later ones read the cache of an earlier one."""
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
        is_latent = self._number("attention.key_length_mla")  # The values are then a part of the cached key.
        indexer_width = 0 if is_windowed else self._number("attention.indexer.key_length")
        return heads * (head_width("key") + (0 if is_latent else head_width("value"))) + indexer_width

    def _state_values(self) -> int:
        """For one recurrent layer: its convolution's last inputs, and its state."""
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
        """A list has a value for each layer, and a number counts for all. Empty if there is neither."""
        value = self._header.metadata.get(f"{self._header.architecture}.{key}")
        if isinstance(value, list):
            return [item if isinstance(item, int) else 0 for item in value + [0] * self._num_layers][: self._num_layers]
        return [value] * self._num_layers if isinstance(value, int) else []

    def _number(self, key: str) -> int:
        return self._header.number(f"{{arch}}.{key}") or 0
