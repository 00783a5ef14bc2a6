"""Runs a training from its checks to the finished adapter. The command line and the page both use it."""

import asyncio
import math
import sys
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from loaders.registry import TRANSFORMERS
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Engine
from modules.contracts.loader import LoadPlan
from modules.extraction.journal import reporting_unwritable
from modules.extraction.prompts import TAUGHT_VARIABLES
from modules.extraction.recipe import digest
from modules.isolation.child import Child, ChildExitedError
from modules.models.downloads.names import without_secrets
from modules.models.downloads.transfer import Progress
from modules.models.inspection.adapters import RECIPE_FILE
from modules.models.inspection.report import ModelReport
from modules.models.locate import find_on_disk
from modules.models.planner import Planner
from modules.serving.generator import Generator
from modules.serving.host import private_engine
from modules.store.files import write_atomically
from modules.training.job import Comparison, TrainingJob, TrainingReport
from modules.training.memory import MemoryPlan, plan_memory
from modules.training.messages import Begin, Encoded, Stepped, Trained, TrainerTask
from modules.training.samples import Sample
from modules.training.schedule import PACKED_TOKENS
from modules.training.teaching import Teaching
from modules.training.work_folder import WorkFolder

Stage = Literal["checking", "downloading", "scoring before", "loading", "training", "scoring after", "done"]

_BYTES_PER_TOKEN = 3
_TAG_TOKENS = 16  # What a chat template writes around a message.
_LEARNT_PARTS = ("content", "reasoning_content", "tool_calls")
_MAX_LOSS = 50  # Keeps exp(loss) from overflowing.


@dataclass
class TrainingProgress:
    stage: Stage = "checking"
    download: Progress | None = None
    num_scored: int = 0  # Held-out examples scored so far.
    num_held_out: int = 0
    num_steps: int = 0
    losses: list[float] = field(default_factory=list)  # One for each finished step.
    seconds_left: float | None = None
    notes: list[str] = field(default_factory=list)


class BaselineModel(NamedTuple):
    """The model that a job has been using, which the fine-tuned one has to beat."""

    name: str
    engine: Engine


class Training:
    """Call `prepare` and then `run`. Cancelling either stops the training, and a later `Training` resumes it."""

    def __init__(
        self, job: TrainingJob, out: Path, planner: Planner, restart: bool = False, is_verbose: bool = False
    ) -> None:
        """`restart` discards an unfinished training for `out`, once the checks have passed."""
        self.job, self.folder, self.progress = job, WorkFolder(out), TrainingProgress()
        self._planner, self._restart, self._is_verbose = planner, restart, is_verbose
        self._teaching: Teaching | None = None

    async def prepare(self) -> MemoryPlan:
        """Checks all that can be checked without torch, and downloads the model if need be. It writes nothing."""
        job = self.job
        self.folder.require_free()
        await asyncio.to_thread(self._require_same_job)
        # An absolute path or a hub id, so that other programs can find the base from any folder.
        base_name = str(find_on_disk(job.model, self._planner.models_dir) or without_secrets(job.model))
        if job.task:
            training_id = digest([await asyncio.to_thread(job.fingerprint), time.time()])
            self._teaching = await asyncio.to_thread(Teaching, job.task, base_name, training_id)
            self.progress.num_held_out = len(self._teaching.held_out)
        values = self._planner.values_for(job.model, {**job.values, "lora": [], "model_draft": None})
        # A GGUF is refused here, before planning would download it or require llama.cpp.
        path = await asyncio.to_thread(self._planner.local_path, job.model, values)
        if str(path or job.model).lower().endswith(".gguf"):
            raise _untrainable(job.model, "in the format gguf")
        plan, report = await self._planner.plan(job.model, values, self._on_download)
        _require_trainable(job.model, plan, report)
        if (footprint := report.footprint) is None:
            raise GramaryeError(ErrorCode.MODEL_INVALID, f"The size of {job.model} cannot be read from its files.")
        samples, snapshot_before = list(job.samples), None
        if self._teaching:
            samples, snapshot_before = await asyncio.to_thread(self._teaching.samples, job.settings)
        settings, variables = job.settings.completed(job.kind, footprint), TAUGHT_VARIABLES if job.task else {}
        self._task = TrainerTask(
            plan, base_name, settings, job.kind, samples, self.folder, dict(variables), snapshot_before
        )
        longest = min(settings.max_length, await asyncio.to_thread(max, map(_guess_tokens, samples)))
        batch_size = settings.batch_size_for(len(samples) if job.task else sys.maxsize)
        num_tokens = max(longest, min(PACKED_TOKENS, batch_size * longest))
        self._plan_memory = partial(plan_memory, plan, report, footprint, settings.rank, num_tokens)
        return self._plan_memory()

    async def run(
        self,
        generator: Generator,
        baseline: BaselineModel | None = None,
        making_room: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> TrainingReport:
        """`making_room` is entered after the baseline model is scored, and before anything else is loaded."""
        with self.folder.locked():
            self.folder.require_free()
            await asyncio.to_thread(self._start_folder)
            try:
                report = await self._train_and_score(generator, baseline, making_room)
            except BaseException as error:
                has_diverged = isinstance(error, GramaryeError) and error.code is ErrorCode.NON_FINITE_LOGITS
                if has_diverged or (isinstance(error, GramaryeError) and not self.folder.last_checkpoint()):
                    self.folder.discard()  # There is nothing to resume from.
                raise
            with reporting_unwritable("The adapter"):
                if self._teaching:
                    recipe = self._teaching.recipe.model_dump_json(indent=1)
                    write_atomically(self.folder.adapter / RECIPE_FILE, recipe.encode())
                report.write(self.folder.adapter)
                self.folder.publish()
        self.progress.stage = "done"
        return report

    async def _train_and_score(
        self,
        generator: Generator,
        baseline: BaselineModel | None,
        making_room: Callable[[], AbstractAsyncContextManager[object]],
    ) -> TrainingReport:
        async with AsyncExitStack() as stack:
            gpu = self._plan_memory().gpu  # If it saw several GPUs, the Trainer would split each batch among them.
            variables = {"CUDA_VISIBLE_DEVICES": gpu.uuid} if gpu else None
            trainer = await Child.start(
                "modules.training.trainer:main", show_output=self._is_verbose, variables=variables
            )
            stack.push_async_callback(trainer.kill)
            trainer.send(self._task)
            await self._follow(trainer)
            comparison = await self._score_before(generator, baseline) if baseline else None
            await stack.enter_async_context(making_room())
            stack.push_async_callback(trainer.kill)  # Frees its memory before the served models are reloaded.
            if not (memory := self._plan_memory()).fits:
                raise memory.refusal()
            comparison = comparison or await self._score_before(generator, None)
            self.progress.stage = "loading"
            trainer.send(Begin(memory.gradient_checkpointing))
            trained = await self._follow(trainer)
            await trainer.kill()
            if comparison:
                comparison.after = await self._f1(generator, None, self._scored_adapter())
            elif trained and trained.num_held_out:
                before, after = (math.exp(min(loss, _MAX_LOSS)) for loss in (trained.loss_before, trained.loss_after))
                comparison = Comparison(
                    measure="perplexity", before=before, after=after, num_held_out=trained.num_held_out
                )
        return TrainingReport(
            model=self._task.base_name,
            kind=self.job.kind,
            description=self.job.description,
            settings=self._task.settings,
            losses=[round(loss, 5) for loss in self.progress.losses],
            comparison=comparison,
            notes=self.progress.notes,
            is_4bit=bool(self._task.plan.settings.options.get("load_in_4bit")),
            origin=self.job.origin,
        )

    async def _follow(self, trainer: Child) -> Trained | None:
        """Follows the trainer until it waits for `Begin`, or has finished."""
        progress, num_timed, seconds = self.progress, 0, 0.0
        while True:
            try:
                message = await trainer.receive()
            except ChildExitedError as exited:
                advice = "It can be resumed." if self.folder.last_checkpoint() else "Start it again."
                raise GramaryeError(ErrorCode.WORKER_CRASHED, f"The trainer ended ({exited}). {advice}") from None
            match message:
                case Encoded(notes, num_steps):
                    progress.notes, progress.num_steps = list(notes), num_steps
                    return None
                case Stepped(step, loss, step_seconds):
                    progress.stage, progress.losses[step - 1 :] = "training", [loss]
                    num_timed, seconds = num_timed + 1, seconds + step_seconds
                    progress.seconds_left = seconds / num_timed * (progress.num_steps - step)
                case Trained():
                    return message
                case GramaryeError():
                    raise message

    async def _score_before(self, generator: Generator, baseline: BaselineModel | None) -> Comparison | None:
        """The F1 without the adapter. It is saved, so that a resumed training need not measure it again."""
        if not self._teaching:
            return None
        if (path := self.folder.baseline_file).exists():
            return Comparison.model_validate_json(path.read_bytes())
        before, name = await self._f1(generator, baseline and baseline.engine, None), baseline.name if baseline else ""
        found = Comparison(measure="F1", before=before, after=0, num_held_out=self.progress.num_held_out, rival=name)
        with reporting_unwritable("The training's state"):
            write_atomically(path, found.model_dump_json().encode())
        return found

    async def _f1(self, generator: Generator, engine: Engine | None, adapter: Path | None) -> float:
        """The F1 on the held-out examples of `engine`, or else of the base with `adapter`."""
        progress, teaching = self.progress, self._teaching
        assert teaching is not None
        progress.stage, progress.num_scored = "scoring after" if adapter else "scoring before", 0

        def count_row() -> None:
            progress.num_scored += 1

        values = {**self.job.values, "lora": [str(adapter)] if adapter else []}
        async with nullcontext(engine) if engine else private_engine(self._planner, self.job.model, values) as asked:
            return await teaching.f1(generator, asked, adapter is not None, count_row)

    def _scored_adapter(self) -> Path:
        if self._task.snapshot_before is None:
            return self.folder.adapter
        self.progress.notes.append("The held-out examples were measured on the way, and then taught as well.")
        return self.folder.snapshot

    def _on_download(self, download: Progress | None) -> None:
        self.progress.stage, self.progress.download = "downloading" if download else "checking", download

    def _is_resumed(self) -> bool:
        return not self._restart and self.folder.job_file.exists() and self.folder.last_checkpoint() is not None

    def _require_same_job(self) -> None:
        if not self._is_resumed():
            return
        begun, asked = TrainingJob.read(self.folder.job_file).fingerprint(), self.job.fingerprint()
        if changed := [part for part in asked if asked[part] != begun[part]]:
            message = f"{self.folder.out.name} is partly trained, and differs in its {' and '.join(changed)}."
            raise GramaryeError(
                ErrorCode.INVALID_PARAMETER, f"{message} Resume it as it was, or start anew.", "restart"
            )

    def _start_folder(self) -> None:
        self._require_same_job()
        with reporting_unwritable("The training's state"):
            if not self._is_resumed():
                self.folder.discard()
            self.folder.drop_incomplete()
            self.job.write(self.folder.job_file)
        self.progress.losses = self.folder.saved_losses()


def _require_trainable(name: str, plan: LoadPlan, report: ModelReport) -> None:
    if plan.spec.name != TRANSFORMERS.name or plan.purpose != "generation":
        what = "an embedding model" if plan.purpose != "generation" else f"in the format {report.format}"
        raise _untrainable(name, what)


def _untrainable(name: str, what: str) -> GramaryeError:
    advice = "Name the safetensors version of a language model. The adapter can be converted for a GGUF afterwards."
    message = f"{without_secrets(name)} cannot be trained, since it is {what}. {advice}"
    return GramaryeError(ErrorCode.UNSUPPORTED, message, "model")


def _guess_tokens(sample: Sample) -> int:
    parts = (message.get(key) or "" for message in sample.messages for key in _LEARNT_PARTS)
    text = "".join(map(str, [sample.text, *parts, *sample.tools]))
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + _TAG_TOKENS * len(sample.messages)
