"""The declarations of the built-in loaders: their formats, packages and options. No back end is imported here."""

from modules.contracts.loader import Footprint, LoaderOption, LoaderSpec, LoadSettings

TRUST_REMOTE_CODE = LoaderOption("trust_remote_code", False, "Run a model's own Python code and open pickled weights.")
CACHE_TYPE = LoaderOption(
    "cache_type",
    "fp16",
    "The type of the attention cache: fp16, or a smaller one such as q8 or q4.",
    (),
    ("--cache_type",),
)


def transformers_weight_bytes(footprint: Footprint, settings: LoadSettings, has_gpu: bool) -> int:
    """The memory that the weights take once transformers has loaded them."""
    from loaders.transformers.dequantization import dequantization_cause  # noqa: PLC0415  # Its libraries would slow --help.

    options = settings.options
    dtype = "bfloat16" if options.get("bf16") else options.get("dtype", "auto")
    value_bytes = 4 if dtype == "float32" or (dtype == "auto" and not has_gpu) else 2
    if method := footprint.dequantizable_method:
        if footprint.num_quantized_parameters and not dequantization_cause(method, settings, has_gpu):
            num_plain = footprint.num_parameters - footprint.num_quantized_parameters
            return footprint.weight_bytes + num_plain * (value_bytes - 2)  # The plain ones are stored in 16 bits.
    elif footprint.is_quantized:
        return footprint.weight_bytes
    elif options.get("load_in_4bit") or options.get("load_in_8bit"):  # Embeddings and scales take the extra.
        return int(footprint.num_parameters * (0.75 if options.get("load_in_4bit") else 1.2))
    return footprint.num_parameters * value_bytes


TRANSFORMERS = LoaderSpec(
    name="transformers",
    factory="loaders.transformers.loader:TransformersLoader",
    embedder_factory="loaders.transformers.embedder:TransformersEmbedder",
    formats=frozenset({"safetensors", "pytorch"}),
    packages=("transformers",),
    extra="transformers",
    aliases=("hf", "huggingface"),
    options=(
        LoaderOption(
            "dtype",
            "auto",
            "The type of the weights; auto suits the device.",
            choices=("auto", "float32", "float16", "bfloat16"),
        ),
        LoaderOption("bf16", False, "Short for --dtype bfloat16."),
        LoaderOption("load_in_4bit", False, "Quantize the weights to 4 bits while loading, with bitsandbytes."),
        LoaderOption("load_in_8bit", False, "Quantize the weights to 8 bits while loading, with bitsandbytes."),
        LoaderOption("use_double_quant", False, "With 4 bits, quantize the scales too.", (), ("--use_double_quant",)),
        LoaderOption("quant_type", "nf4", "The 4-bit type.", ("nf4", "fp4"), ("--quant_type",)),
        LoaderOption("gpu_memory", "", "GiB of weights for each GPU, as in 10,20; the rest is offloaded to the CPU."),
        LoaderOption("cpu_memory", "", "GiB of weights for the CPU; the rest is read from disk at each step."),
        TRUST_REMOTE_CODE,
    ),
    takes_loras=True,
    weight_bytes=transformers_weight_bytes,
)

LLAMA_CPP = LoaderSpec(
    name="llama.cpp",
    factory="loaders.llama_cpp.loader:LlamaCppLoader",
    embedder_factory="loaders.llama_cpp.loader:LlamaCppEmbedder",
    formats=frozenset({"gguf"}),
    packages=("llama-cpp-python",),
    extra="llama-cpp",
    aliases=("llama-cpp-python", "llamacpp_HF"),
    options=(
        LoaderOption("gpu_layers", -1, "Layers to put on the GPU; -1 is as many as fit.", (), ("--n-gpu-layers",)),
        CACHE_TYPE,
    ),
    takes_loras=True,
)

_EXLLAMA_OPTIONS = (
    LoaderOption(
        "gpu_split", "", "GiB to use on each GPU, as in 20,7; 0 leaves one out. By default they fill in turn."
    ),
    LoaderOption("enable_tp", False, "Split every layer over the GPUs (tensor parallelism).", (), ("--enable_tp",)),
    CACHE_TYPE,
    TRUST_REMOTE_CODE,
)

EXLLAMAV2 = LoaderSpec(
    name="ExLlamaV2",
    factory="loaders.exllama.v2:ExLlamaV2Loader",
    formats=frozenset({"exl2", "gptq", "safetensors"}),
    packages=("exllamav2",),
    extra="exllamav2",
    aliases=("ExLlamav2_HF", "exlamav2", "exllama2", "exllama2_HF", "exl2", "AutoGPTQ"),
    options=_EXLLAMA_OPTIONS,
    takes_loras=True,
    needs_cuda=True,
)

EXLLAMAV3 = LoaderSpec(
    name="ExLlamaV3",
    factory="loaders.exllama.v3:ExLlamaV3Loader",
    formats=frozenset({"exl3", "safetensors"}),
    packages=("exllamav3",),
    extra="exllamav3",
    aliases=("ExLlamav3_HF", "exlamav3", "exllama3", "exllama3_HF", "exl3"),
    options=_EXLLAMA_OPTIONS,
    takes_loras=True,
    needs_cuda=True,
)
