"""The trainer's process: it encodes the samples, trains the adapter and measures the loss on what was held out."""

import math
import os
import pickle
import queue
import random
import threading
import traceback
from dataclasses import replace
from importlib import metadata
from typing import Any

from transformers import AutoConfig

from loaders.hf_tokenizer import HFTokenizer
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.engine.health import is_out_of_memory
from modules.isolation.channel import Channel
from modules.training.encoding import SampleEncoder
from modules.training.lora import mean_loss, train_lora
from modules.training.messages import Encoded, Trained, TrainerTask
from modules.training.samples import TokenSequence
from modules.training.schedule import hold_out_groups, shuffled_epochs


def main(channel: Channel) -> None:
    """The main thread only listens, so that it notices the parent's death."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_run, args=(channel, inbox), daemon=True).start()
    while True:
        inbox.put(pickle.loads(channel.receive()))


def _run(channel: Channel, inbox: "queue.SimpleQueue[Any]") -> None:
    try:
        task: TrainerTask = inbox.get()
        sequences, held_out, notes = _encode(task)
        batch_size = task.settings.batch_size_for(len(sequences))
        channel.send(Encoded(tuple(notes), math.ceil(len(sequences) / batch_size)))
        model = train_lora(task, inbox.get(), sequences, batch_size, channel.send)
        unseen = [sequence for group in held_out for sequence in group]
        with model.disable_adapter():
            loss_before = mean_loss(model, unseen)
        channel.send(Trained(len(held_out), loss_before, mean_loss(model, unseen)))
    except BaseException as error:  # Also a Rust panic.
        channel.send(_explain(error))
        os._exit(1)


def _encode(task: TrainerTask) -> tuple[list[TokenSequence], list[list[TokenSequence]], list[str]]:
    """Returns the sequences in the order of training, the groups that are held out, and notes."""
    path, loading = task.plan.path, task.plan.settings
    trust = bool(loading.options.get("trust_remote_code"))
    config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
    tokenizer, size = HFTokenizer(path, config, trust, loading.chat_template), config.get_text_config().vocab_size
    vocabulary, chat_format = tokenizer.vocabulary(size, size), tokenizer.chat_format()
    chat_format = replace(chat_format.overridden_by(loading.chat_template), tool_tokens=vocabulary.tool_tokens())
    encoder = SampleEncoder(chat_format, tokenizer.tokenize, vocabulary, task.settings.max_length)
    groups = [encoder.encode(sample, task.variables) for sample in task.samples]
    if task.kind == "examples":
        return [sequence for group in groups for sequence in group], [], encoder.notes
    groups = [[window] for group in groups for window in group] if task.kind == "text" else list(filter(None, groups))
    if not groups:
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, "The data has nothing to learn from. Check the file.")
    held_out, others = hold_out_groups(groups)
    count = task.settings.num_to_show(task.kind, len(others))
    ordered = shuffled_epochs(others, count, random.Random(task.settings.seed))
    return ordered, [groups[index] for index in held_out], encoder.notes


def _explain(error: BaseException) -> GramaryeError:
    if isinstance(error, GramaryeError):
        return error
    traceback.print_exc()
    cause = f"{type(error).__name__}: {str(error).strip()[:1000]}"
    if is_out_of_memory(error):
        advice = "Close other programs and resume, or lower --max-length, add --load-in-4bit or use a smaller model."
        return GramaryeError(ErrorCode.OUT_OF_MEMORY, f"Training ran out of memory ({cause}). {advice}")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("transformers", "peft", "torch"))
    message = f"Training failed with {cause} (running {versions}). --verbose shows the traceback."
    return GramaryeError(ErrorCode.GENERATION_FAILED, message)
