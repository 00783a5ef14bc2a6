"""What the Models tab calls each load setting, and how it explains it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from modules.contracts.loader import LoaderOption


@dataclass(frozen=True)
class SettingLabel:
    label: str
    help: str = ""
    placeholder: str = "Automatic"  # Shown in the empty box, to describe the default.
    choices: Mapping[str, str] = field(default_factory=dict)  # Labels, by value.
    is_main: bool = False  # If false, the setting is under More settings.


_SHRINKS = "Smaller is faster, but loses small print."
# In the form's order. `quantize` stands for load_in_4bit and load_in_8bit, and `dtype` for bf16 too.
SETTING_LABELS: Mapping[str, SettingLabel] = MappingProxyType(
    {
        "served_model": SettingLabel("Model", "Which of the server's models to use.", "The running one", is_main=True),
        "api_key": SettingLabel("API key", "It is never shown. Empty keeps the one in use or saved.", "", is_main=True),
        "ctx_size": SettingLabel(
            "Context length", "How many tokens the model keeps in view. More take more memory.", is_main=True
        ),
        "device": SettingLabel(
            "Run on", "Automatic uses the GPU.", choices={"auto": "Automatic", "cpu": "The CPU alone"}, is_main=True
        ),
        "gpu_layers": SettingLabel(
            "Layers on the GPU", "The others run on the CPU, more slowly.", "As many as fit", is_main=True
        ),
        "quantize": SettingLabel(
            "Shrink the weights",
            "Fewer bits take less memory, and cost some accuracy.",
            choices={"": "No", "8": "To 8 bits", "4": "To 4 bits"},
            is_main=True,
        ),
        "gguf_copy": SettingLabel(
            "Run an 8-bit copy on llama.cpp",
            "It writes faster on a CPU. With an adapter or a number format, the original runs.",
            is_main=True,
        ),
        "cache_type": SettingLabel(
            "Context precision",
            "Fewer bits fit a longer context, and cost some accuracy.",
            choices={"fp16": "16 bits (fp16)", "q8": "8 bits (q8)", "q4": "4 bits (q4)"},
            is_main=True,
        ),
        "loader": SettingLabel("Loader", "The library that runs the model.", choices={"": "Automatic"}),
        "parallel": SettingLabel("Replies at once", "Further requests wait for their turn."),
        "threads": SettingLabel("CPU threads", "Automatic follows the cores that other programs leave free."),
        "model_draft": SettingLabel(
            "Draft model", "A much smaller model of the same family. It proposes tokens, for speed.", "None"
        ),
        "dtype": SettingLabel(
            "Number format",
            "Computing in 16 bits is slow on most CPUs.",
            choices={
                "auto": "Automatic",
                "float32": "32 bits (float32)",
                "float16": "16 bits (float16)",
                "bfloat16": "16 bits (bfloat16)",
            },
        ),
        "quant_type": SettingLabel(
            "4-bit format", "NF4 is usually more accurate.", choices={"nf4": "NF4", "fp4": "FP4"}
        ),
        "gpu_memory": SettingLabel(
            "GPU memory for weights", "GiB for each GPU, as in 10,20. The rest goes to the CPU."
        ),
        "gpu_split": SettingLabel("Memory on each GPU", "GiB, as in 20,7. A 0 leaves that GPU out."),
        "cpu_memory": SettingLabel("RAM for weights", "In GiB. The rest is read from disk, very slowly.", "No limit"),
        "mmproj": SettingLabel("Projector", "The mmproj file that lets the model see, or “none”.", "The one beside it"),
        "max_picture_size": SettingLabel("Picture size", f"The longer side, in pixels. {_SHRINKS}"),
        "max_picture_tokens": SettingLabel("Tokens for a picture", _SHRINKS),
        "use_double_quant": SettingLabel("Shrink the scales too", "Saves about a tenth more memory at 4 bits."),
        "enable_tp": SettingLabel("Split each layer over the GPUs", "Tensor parallelism, which can be faster."),
        "trust_remote_code": SettingLabel("Run the model's own code", "It has all the rights of the server."),
        "lora": SettingLabel("LoRA adapters"),
    }
)


def label_of(option: LoaderOption) -> SettingLabel:
    """A plugin's option is not in SETTING_LABELS, so its label comes from its name and its help text."""
    return SETTING_LABELS.get(option.name) or SettingLabel(
        option.name.replace("_", " ").capitalize(), option.help, str(option.default)
    )
