"""The time to the first token of a reply to a picture, relative to transformers' own processor and `generate`.

    .venv/bin/python -m benchmarks.pictures [--model NAME] [--max-picture-size 512] [--rounds 3] [--threads 1]

Both sides start from a PNG file's bytes and a chat, and take turns. Each round has a new picture, so no cache helps.
Gramarye's side is its template, admission and decode loop in this process, without the HTTP server.
"""

import argparse
import io
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText

from loaders.registry import TRANSFORMERS
from loaders.transformers.loader import TransformersLoader
from loaders.transformers.picture_processor import open_processor
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import GenerationRequest, ReplySettings, no_vision_error
from modules.contracts.loader import LoadSettings
from modules.contracts.parameters import SamplingParams
from modules.contracts.pictures import Picture
from modules.conversation.chat import Chat
from modules.conversation.prompt import render_prompt
from modules.engine.admission import Admission
from modules.engine.decode_loop import DecodeLoop
from modules.engine.messages import JobOutput, StepBegan
from modules.models.downloads import hub

QUESTION = "What is the total?"
FirstToken = tuple[int, int]  # The prompt's length, and the token that follows it.


class Ours:
    def __init__(self, folder: Path, settings: LoadSettings) -> None:
        self._loader = TransformersLoader(folder, settings)
        if not self._loader.sees:
            raise no_vision_error(self._loader.why_blind)
        self._loop = DecodeLoop(self._loader, TRANSFORMERS, _raise_errors)
        self._admission = Admission(self._loader, logits_device=self._loop.logits_device)
        self.device = self._loop.logits_device

    def first_token(self, picture: Picture) -> FirstToken:
        chat = Chat([{"role": "user", "content": picture.mark + QUESTION}])
        text = render_prompt(self._loader.chat_format, chat, marks={picture.mark}).text
        settings = ReplySettings(SamplingParams(temperature=0), max_tokens=1)
        state = self._admission.admit(GenerationRequest(text, settings, is_chat=True, pictures=(picture,)))
        self._loop.add(0, state)
        while self._loop.has_work:
            self._loop.step()
        return state.usage.num_prompt_tokens, state.tokens[-1]


class Plain:
    def __init__(self, folder: Path, device: torch.device, dtype: str, max_size: int) -> None:
        self._processor = open_processor(folder)
        self._model: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, device_map=device)
        self._options = {"size": {"longest_edge": max_size}} if max_size else {}

    def first_token(self, picture: Picture) -> FirstToken:
        content = [{"type": "image", "image": Image.open(io.BytesIO(picture.data))}, {"type": "text", "text": QUESTION}]
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=self._options,
        ).to(self._model.device, self._model.dtype)
        tokens = self._model.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()
        return len(tokens) - 1, tokens[-1]


def _raise_errors(message: JobOutput | StepBegan) -> None:
    if isinstance(message, JobOutput) and isinstance(message.output, GramaryeError):
        raise message.output


def receipt(number: int) -> Picture:
    image = Image.new("RGB", (384, 512), "white")
    lines = f"CORNER SHOP\n\nTea   {number + 2}.00\nCake  3.50\n\nTOTAL {number + 5}.50"
    ImageDraw.Draw(image).multiline_text((30, 40), lines, "black", ImageFont.load_default(40))
    image.save(data := io.BytesIO(), "PNG")
    return Picture(data.getvalue(), *image.size)


def timed(run: Callable[[], FirstToken]) -> tuple[FirstToken, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    return run(), time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="A folder or a hub id.")
    parser.add_argument("--max-picture-size", type=int, default=0, help="For a processor that has only a longest_edge.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    flags = parser.parse_args()
    folder = Path(flags.model) if Path(flags.model).is_dir() else hub.fetch(flags.model)
    options = {"max_picture_size": flags.max_picture_size, "dtype": flags.dtype}
    ours = Ours(folder, LoadSettings(num_threads=flags.threads, options=options, device=flags.device))
    sides: list[Ours | Plain] = [ours, Plain(folder, ours.device, flags.dtype, flags.max_picture_size)]
    ratios = []
    print("Round  Tokens  Same token  Seconds (ours, plain)  CPU seconds (ours, plain)")
    for number in range(flags.rounds + 1):
        results = {side: timed(partial(side.first_token, receipt(number))) for side in sides[:: (-1) ** number]}
        (token, wall, cpu), (plain_token, plain_wall, plain_cpu) = (results[side] for side in sides)
        print(f"{number or 'warm':>5}  {token[0]:6}  {token == plain_token!s:>10}", end="")
        print(f"  {wall:10.3f} {plain_wall:10.3f}  {cpu:12.3f} {plain_cpu:12.3f}", flush=True)
        ratios += [(wall / plain_wall, cpu / plain_cpu)] * bool(number)
    for name, values in zip(("Time", "CPU time"), zip(*ratios, strict=True), strict=True):
        print(f"{name}, relative: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
