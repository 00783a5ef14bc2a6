"""The declarations of the ExLlama loaders. They import no back end."""

from loaders.specs import CACHE_TYPE, TRUST_REMOTE_CODE
from modules.contracts.loader import LoaderOption, LoaderSpec

_OPTIONS = (
    LoaderOption(
        "gpu_split", "", "GiB to use on each GPU, as in 20,7; 0 leaves one out. By default they fill in turn."
    ),
    LoaderOption("enable_tp", False, "Split every layer over the GPUs (tensor parallelism).", (), ("--enable_tp",)),
    CACHE_TYPE,
    TRUST_REMOTE_CODE,
)

EXLLAMAV2 = LoaderSpec(
    name="ExLlamaV2",
    factory="loaders.exllamav2_loader:ExLlamaV2Loader",
    formats=frozenset({"exl2", "gptq", "safetensors"}),
    packages=("exllamav2",),
    extra="exllamav2",
    aliases=("ExLlamav2_HF", "exlamav2", "exllama2", "exllama2_HF", "exl2", "AutoGPTQ"),
    options=_OPTIONS,
    takes_loras=True,
    needs_cuda=True,
)

EXLLAMAV3 = LoaderSpec(
    name="ExLlamaV3",
    factory="loaders.exllamav3_loader:ExLlamaV3Loader",
    formats=frozenset({"exl3", "safetensors"}),
    packages=("exllamav3",),
    extra="exllamav3",
    aliases=("ExLlamav3_HF", "exlamav3", "exllama3", "exllama3_HF", "exl3"),
    options=_OPTIONS,
    takes_loras=True,
    needs_cuda=True,
)

EXLLAMA_SPECS = (EXLLAMAV2, EXLLAMAV3)
