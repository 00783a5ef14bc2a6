"""The default model for a first run, and better ones to suggest for the machine's memory and cores."""

from dataclasses import dataclass

from loaders import cores
from loaders.registry import Registry, install_command, is_installed
from modules.models.hardware import FreeMemory, Place

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_AMPLE_RAM_GIB = 6
_SHARE_OF_RAM = 0.75  # The share of free RAM that a model may take, so that other programs still have room.


@dataclass(frozen=True)
class Starter:
    title: str
    name: str
    format: str
    download_gib: float
    memory_gib: int  # Roughly, with a context of 8,192 tokens.
    min_cores: int  # About how many it takes to generate at reading speed without a GPU.
    remark: str


@dataclass(frozen=True)
class StarterCard:
    starter: Starter
    fits: Place | None
    runs_well: bool
    install_command: str | None  # Set if its loader is missing.


# From small to large. All are instruct models under Apache 2.0, and none is gated.
STARTERS = (
    Starter("SmolLM2 360M", DEFAULT_MODEL, "safetensors", 0.7, 2, 1, "Tiny; for trying grammars."),
    Starter("Qwen2.5 1.5B", "Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M", "gguf", 1.0, 2, 2, "Quick on any laptop."),
    Starter("Qwen3 4B", "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", "gguf", 2.3, 4, 4, "A good all-rounder."),
    Starter("Mistral Nemo 12B", "bartowski/Mistral-Nemo-Instruct-2407-GGUF:Q4_K_M", "gguf", 7.0, 9, 16, "For stories."),
    Starter(
        "Qwen3 30B-A3B", "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M", "gguf", 17.3, 19, 4, "Fast for its size."
    ),
)


def suggestions(registry: Registry, device: str) -> list[StarterCard]:
    """Rates each starter model against the memory that is free now."""
    memories = {kind: FreeMemory.now(registry.default_for(kind), device) for kind in {each.format for each in STARTERS}}
    num_cores = cores.num_usable_cores()

    def suggest(starter: Starter) -> StarterCard:
        free, needed_bytes = memories[starter.format], starter.memory_gib * 2**30
        place = free.place_for(needed_bytes)
        has_room = needed_bytes <= free.gpu_bytes + free.ram_bytes * _SHARE_OF_RAM
        suits_cpu = has_room and free.ram_bytes >= _AMPLE_RAM_GIB * 2**30 and num_cores >= starter.min_cores
        command = None if is_installed(free.spec) else install_command(free.spec.packages[0], free.spec.extra)
        return StarterCard(starter, place, place == "gpu" or suits_cpu, command)

    return list(map(suggest, STARTERS))


def recommended(cards: list[StarterCard]) -> Starter | None:
    """The largest model that runs well, other than the default one."""
    return next((card.starter for card in cards[::-1] if card.runs_well and card.starter.name != DEFAULT_MODEL), None)


def advice(cards: list[StarterCard], has_model: bool) -> str | None:
    """The advice to print when the server runs the default model, or no model."""
    lines = [] if has_model else [f"No model is loaded. For a tiny one, start with: --model {DEFAULT_MODEL}"]
    if best := recommended(cards):
        offer = f"This machine has room for {best.title}, a download of {best.download_gib} GiB."
        lines.append(f"{offer} For better answers, start with: --model {best.name}")
        if command := next(card.install_command for card in cards if card.starter is best):
            lines.append(f"That needs another back end: {command}")
    return "\n".join(lines) or None
