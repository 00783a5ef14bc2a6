"""The CPU time that reading a prompt takes through the decode loop, against one plain pass of transformers.

    .venv/bin/python -m benchmarks.prefill [--tokens N] [--rounds N] [--threads N] [FAMILY or FOLDER ...]

A family is a random model with a checkpoint's layout, widened until its matrix products outweigh Python. The two ways
take turns, and a first round is left out.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from tests.support.back_ends import open_loader
from tests.support.checkpoints import LAYOUTS, random_tokens, replies, tokens_per_call, write_checkpoint
from tests.support.local_engine import LocalEngine

_WIDE = {"hidden_size": 1024, "intermediate_size": 3072}
# Only where the layout sets them. Windows and the scans' chunks are those of the real checkpoints.
_OVERRIDES = {
    "head_dim": 128,
    "global_head_dim": 256,
    "sliding_window": 512,
    "moe_intermediate_size": 512,
    "num_experts": 16,
    "n_routed_experts": 16,
    "shared_intermediate_size": 1024,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_n_heads": 32,
    "mamba_num_heads": 32,
    "mamba_head_dim": 64,
    "mamba_d_state": 128,
    "ssm_state_size": 128,
    "mamba_chunk_size": 256,
    "chunk_size": 128,
}
_FAMILIES = ("llama-3", "qwen3.5", "qwen3-next", "lfm2", "granite-4-h", "nemotron-3", "gemma-4-e2b", "phi-4-mini")


def write_wide(folder: Path, family: str) -> None:
    layout = LAYOUTS[family]
    sizes: dict[str, object] = {**_WIDE, **{key: size for key, size in _OVERRIDES.items() if key in layout.text}}
    rope = layout.text.get("rope_parameters", {})
    if "long_factor" in rope:  # One for each pair of rotated dimensions.
        repeats = _WIDE["hidden_size"] // 64
        sizes["rope_parameters"] = rope | {key: rope[key] * repeats for key in ("short_factor", "long_factor")}
    write_checkpoint(folder, layout, **sizes)


def measure(folder: Path, num_tokens: int, num_rounds: int) -> tuple[int, float, float, float]:
    """The number of passes, the median seconds of the loop and of transformers, and the median of their ratios."""
    loader = open_loader("transformers", folder, context_length=num_tokens + 8)
    model = type(loader._model).from_pretrained(folder, dtype=torch.float32)  # Without the loader's tuning.
    prompt, rounds = random_tokens(num_tokens), []
    for _ in range(num_rounds + 1):
        engine = LocalEngine(loader)  # A new one has no prefix to reuse.
        with tokens_per_call(loader) as widths:
            began = time.process_time()
            [reply] = replies(engine, [prompt], 1)
            ours = time.process_time() - began
        if reply.error:
            raise reply.error
        with torch.inference_mode():
            began = time.process_time()
            model(input_ids=torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
            plain = time.process_time() - began
        rounds.append((ours, plain, ours / plain))
    ours, plain, ratio = map(statistics.median, zip(*rounds[1:], strict=True))
    return len(widths), ours, plain, ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=_FAMILIES, help=f"A model's folder, or: {', '.join(LAYOUTS)}")
    parser.add_argument("--tokens", type=int, default=640)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    print("| Model | Passes | CPU seconds | transformers | Ratio |\n|---|--:|--:|--:|--:|")
    for model in flags.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch if model in LAYOUTS else model)
            if model in LAYOUTS:
                write_wide(folder, model)
            num_passes, ours, plain, ratio = measure(folder, flags.tokens, flags.rounds)
        print(f"| {model} | {num_passes} | {ours:.2f} | {plain:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
