"""What the Models tab calls each load setting, and how it explains it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from modules.contracts.loader import LoaderOption


@dataclass(frozen=True)
class Wording:
    label: str
    help: str = ""
    placeholder: str = "Automatic"  # Shown in the empty box, to describe the default.
    choices: Mapping[str, str] = field(default_factory=dict)  # Labels, by value.
    is_main: bool = False  # If false, the setting is under More settings.


_SHRINKS = "Smaller is faster, but loses small print."
# In the form's order. `quantize` stands for load_in_4bit and load_in_8bit, and `dtype` for bf16 too.
WORDS: Mapping[str, Wording] = MappingProxyType(
    {
        "served_model": Wording("Model", "Which of the server's models to use.", "The running one", is_main=True),
        "api_key": Wording("API key", "It is never shown. Empty keeps the one in use or saved.", "", is_main=True),
        "ctx_size": Wording(
            "Context length", "How many tokens the model keeps in view. More take more memory.", is_main=True
        ),
        "device": Wording(
            "Run on", "Automatic uses the GPU.", choices={"auto": "Automatic", "cpu": "The CPU alone"}, is_main=True
        ),
        "gpu_layers": Wording(
            "Layers on the GPU", "The others run on the CPU, more slowly.", "As many as fit", is_main=True
        ),
        "quantize": Wording(
            "Shrink the weights",
            "Fewer bits take less memory, and cost some accuracy.",
            choices={"": "No", "8": "To 8 bits", "4": "To 4 bits"},
            is_main=True,
        ),
        "gguf_copy": Wording(
            "Run an 8-bit copy on llama.cpp",
            "It writes faster on a CPU. With an adapter or a number format, the original runs.",
            is_main=True,
        ),
        "cache_type": Wording(
            "Context precision",
            "Fewer bits fit a longer context, and cost some accuracy.",
            choices={"fp16": "16 bits (fp16)", "q8": "8 bits (q8)", "q4": "4 bits (q4)"},
            is_main=True,
        ),
        "loader": Wording("Loader", "The library that runs the model.", choices={"": "Automatic"}),
        "parallel": Wording("Replies at once", "Further requests wait for their turn."),
        "threads": Wording("CPU threads", "Automatic follows the cores that other programs leave free."),
        "model_draft": Wording(
            "Draft model", "A much smaller model of the same family. It proposes tokens, for speed.", "None"
        ),
        "dtype": Wording(
            "Number format",
            "Computing in 16 bits is slow on most CPUs.",
            choices={
                "auto": "Automatic",
                "float32": "32 bits (float32)",
                "float16": "16 bits (float16)",
                "bfloat16": "16 bits (bfloat16)",
            },
        ),
        "quant_type": Wording("4-bit format", "NF4 is usually more accurate.", choices={"nf4": "NF4", "fp4": "FP4"}),
        "gpu_memory": Wording("GPU memory for weights", "GiB for each GPU, as in 10,20. The rest goes to the CPU."),
        "gpu_split": Wording("Memory on each GPU", "GiB, as in 20,7. A 0 leaves that GPU out."),
        "cpu_memory": Wording("RAM for weights", "In GiB. The rest is read from disk, very slowly.", "No limit"),
        "mmproj": Wording("Projector", "The mmproj file that lets the model see, or “none”.", "The one beside it"),
        "max_picture_size": Wording("Picture size", f"The longer side, in pixels. {_SHRINKS}"),
        "max_picture_tokens": Wording("Tokens for a picture", _SHRINKS),
        "use_double_quant": Wording("Shrink the scales too", "Saves about a tenth more memory at 4 bits."),
        "enable_tp": Wording("Split each layer over the GPUs", "Tensor parallelism, which can be faster."),
        "trust_remote_code": Wording("Run the model's own code", "It has all the rights of the server."),
        "lora": Wording("LoRA adapters"),
    }
)


def wording_of(option: LoaderOption) -> Wording:
    """A plugin's option is not in WORDS, so its wording comes from its name and its help text."""
    return WORDS.get(option.name) or Wording(
        option.name.replace("_", " ").capitalize(), option.help, str(option.default)
    )
