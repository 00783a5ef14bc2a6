"""Trains a LoRA on token sequences, with PEFT and transformers' Trainer."""

import json
import math
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from loaders.transformers.loader import auto_class
from loaders.transformers.weights import Weights
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.training.messages import Begin, Stepped, TrainerTask
from modules.training.packing import PackedRow, can_pack, pack, target_logits
from modules.training.samples import TokenSequence
from modules.training.schedule import MicroBatch, micro_batches_of

_WARMUP_SHARE = 0.06


def train_lora(
    task: TrainerTask,
    begin: Begin,
    sequences: Sequence[TokenSequence],
    batch_size: int,
    on_step: Callable[[Stepped], None],
) -> Any:
    """Resumes from the last checkpoint, saves the adapter in the task's folder, and returns the PEFT model."""
    settings, path, loading = task.settings, task.plan.path, replace(task.plan.settings, loras=())
    weights = Weights(auto_class(path, bool(loading.options.get("trust_remote_code"))), path, loading)
    set_seed(settings.seed)
    lora = LoraConfig(task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules="all-linear")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # PEFT adjusts itself to GPT-2, and says so.
        model = get_peft_model(weights.model, lora).eval()
    longest = max(len(sequence.token_ids) for sequence in sequences)
    micro_batches, accumulation_steps = micro_batches_of(sequences, batch_size, can_pack(model, longest))
    is_on_gpu = weights.device.type == "cuda"
    arguments = TrainingArguments(
        str(task.folder.checkpoints),
        num_train_epochs=1,  # `micro_batches` holds every epoch.
        train_sampling_strategy="sequential",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation_steps,
        learning_rate=settings.learning_rate,
        warmup_steps=_WARMUP_SHARE,
        use_cpu=weights.device.type == "cpu",
        bf16=is_on_gpu and weights.dtype is torch.bfloat16,
        fp16=is_on_gpu and weights.dtype is torch.float16,
        seed=settings.seed,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",  # The callback saves at timed intervals.
        save_total_limit=2,  # A kill may leave the newer checkpoint incomplete.
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
    )
    if begin.gradient_checkpointing and weights.model.supports_gradient_checkpointing:
        weights.model.gradient_checkpointing_enable({"use_reentrant": False})
    snapshot_step = None if task.snapshot_before is None else task.snapshot_before // batch_size
    callback = _ProgressCallback(task, snapshot_step, on_step)
    trainer = _PackedTrainer(model, arguments, _collate, micro_batches, callbacks=[callback])
    trainer.remove_callback(PrinterCallback)
    checkpoint = task.folder.last_checkpoint()
    trainer.train(str(checkpoint) if checkpoint else None)
    _save(model, task.folder.adapter, task.base_name)
    return model.eval()


@torch.no_grad()
def mean_loss(model: Any, sequences: Sequence[TokenSequence]) -> float:
    total = sum(float(_summed_loss(model, pack([sequence]))) for sequence in sequences)
    return total / max(1, sum(int(sequence.is_target.sum()) for sequence in sequences))


def _summed_loss(model: Any, row: PackedRow) -> Tensor:
    logits = target_logits(model, row)
    return cross_entropy(logits, row.targets.to(logits.device), reduction="sum")


def _collate(micro_batches: list[MicroBatch]) -> dict[str, Any]:
    return {**pack(micro_batches[0].sequences)._asdict(), "weight": micro_batches[0].weight}


class _PackedTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        weight: float = inputs["weight"]
        return _summed_loss(model, PackedRow._make(map(inputs.__getitem__, PackedRow._fields))) * weight


class _ProgressCallback(TrainerCallback):
    """Reports each step, stops at a loss that is not finite, and saves a checkpoint every `save_every` seconds."""

    def __init__(self, task: TrainerTask, snapshot_step: int | None, on_step: Callable[[Stepped], None]) -> None:
        self._task, self._snapshot_step, self._on_step = task, snapshot_step, on_step
        self._last_step = self._last_save = time.monotonic()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self._snapshot_step:
            _save(kwargs["model"], self._task.folder.snapshot, self._task.base_name)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_due = time.monotonic() - self._last_save >= self._task.settings.save_every
        control.should_save = is_due or state.global_step == state.max_steps

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (loss := kwargs["logs"].get("loss")) is None:
            return
        # With float16, the trainer skips a step whose gradients overflow.
        if not math.isfinite(loss) or not (args.fp16 or math.isfinite(kwargs["logs"].get("grad_norm", 0))):
            raise _not_finite(state.global_step, args)
        began, self._last_step = self._last_step, time.monotonic()
        self._on_step(Stepped(state.global_step, loss, self._last_step - began))

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._task.folder.mark_complete(state.global_step)
        self._last_save = time.monotonic()


def _not_finite(step: int, arguments: Any) -> GramaryeError:
    if step > 2:  # The first step has a learning rate of 0, so until then the adapter adds nothing.
        cause = f"the learning rate of {arguments.learning_rate:g} is too high. Lower --learning-rate"
    else:
        cause = "the model's weights are damaged, or overflow their type. Download it again"
    message = f"The loss is not finite at step {step:,}, so training stopped. Most likely {cause}"
    return GramaryeError(ErrorCode.NON_FINITE_LOGITS, f"{message}{', or add --dtype float32' * arguments.fp16}.")


def _save(model: Any, folder: Path, base_name: str) -> None:
    """Saves the adapter, replacing the local cache path that PEFT records as its base. Drops the blank model card."""
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    config = json.loads((path := folder / "adapter_config.json").read_bytes())
    path.write_text(json.dumps(config | {"base_model_name_or_path": base_name}, indent=2), encoding="utf-8")
    shutil.copymode(path, folder / "adapter_model.safetensors")  # safetensors lets only its owner read it.
