"""The worker process, which owns one loaded model.

One thread receives the supervisor's messages, a pool of threads admits requests, and the main thread runs the decode
and embedding loops.
"""

import math
import os
import pickle
import pkgutil
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from loaders.cores import AdaptiveThreads, num_usable_cores
from loaders.memory import hide_other_gpus
from modules.contracts.errors import ErrorCode, GramaryeError, draft_model_error
from modules.contracts.generation import (
    CallText,
    ChatFormat,
    GenerationRequest,
    ModelInfo,
    ReasoningDelta,
    TextDelta,
    Token,
    TokenScore,
)
from modules.contracts.loader import Embedder, Loader, LoadPlan, LoadSettings, PictureReader, ThreadSetter
from modules.engine.admission import Admission
from modules.engine.decode_loop import DecodeLoop
from modules.engine.draft_model import DraftLoader, torch_threads
from modules.engine.draft_pairing import check_pairing, relative_cost
from modules.engine.embed_loop import EmbedJob, EmbedLoop
from modules.engine.health import explain_failure, trial_pass, vocabulary_warnings
from modules.engine.messages import (
    Cancel,
    Decode,
    Embed,
    Exiting,
    JobOutput,
    Loaded,
    MatchTexts,
    Preparing,
    StepBegan,
    StopReplies,
    Submit,
    Tokenize,
)
from modules.engine.request_state import RequestState
from modules.isolation.channel import Channel
from modules.plugins.discovery import import_script

MAX_DELAY_SECONDS = 0.05  # Streamed text still looks smooth at this rate.

_NUM_ADMISSION_THREADS = 4


def main(channel: Channel) -> None:
    plan: LoadPlan = pickle.loads(channel.receive())
    worker = Worker(channel, plan)
    # Listening starts before the load, so that the server's death is noticed during it.
    threading.Thread(target=worker.listen, daemon=True).start()
    try:
        hide_other_gpus(plan.settings.device)
        # The draft model loads first, so that an automatic context size is fitted to the memory that is left.
        draft = _open_draft(plan.draft, plan.settings) if plan.draft else None
        worker.serve(_open(plan), draft)
    except BaseException as error:  # BaseException also covers a Rust panic.
        worker.outgoing.flush()
        channel.send(Exiting(explain_failure(error, plan.spec)))
    finally:
        os._exit(1)  # A normal exit would wait for threads and for a device that may be hung.


def _open(plan: LoadPlan) -> Loader | Embedder:
    if plan.spec.extension:
        import_script(plan.spec.extension)
    factory = plan.spec.embedder_factory if plan.purpose == "embedding" else None
    model: Loader | Embedder = pkgutil.resolve_name(factory or plan.spec.factory)(plan.path, plan.settings)
    return model


def _open_draft(plan: LoadPlan, main: LoadSettings) -> DraftLoader:
    with torch_threads(torch.get_num_threads()):
        try:
            loader = cast(Loader, _open(replace(plan, settings=replace(plan.settings, num_threads=main.num_threads))))
            trial_pass(loader, slot=0)
        except Exception as error:
            raise draft_model_error(explain_failure(error, plan.spec)) from error
        cost = relative_cost(plan.settings.footprint, main.footprint, loader.device)
        return DraftLoader(loader, cost, torch.get_num_threads())


class Worker:
    _loader: Loader | None = None
    _embed_loop: EmbedLoop | None = None
    _admission: Admission
    _decode_loop: DecodeLoop

    def __init__(self, channel: Channel, plan: LoadPlan) -> None:
        self._channel = channel
        self.outgoing = MessageBuffer(channel.send)
        self._spec = plan.spec
        self._model_name = plan.path.name
        self._settings = plan.settings
        self._draft_warnings: list[str] = []
        self._admission_threads = ThreadPoolExecutor(_NUM_ADMISSION_THREADS)
        self._inbox: queue.SimpleQueue[Cancel | StopReplies | tuple[int, RequestState | EmbedJob]] = queue.SimpleQueue()
        self._active_jobs: set[int] = set()  # The supervisor ends every job with Cancel, finished or not.

    def listen(self) -> None:
        while True:
            message = pickle.loads(self._channel.receive())
            if isinstance(message, Submit):
                self._active_jobs.add(message.job_id)
                self._admission_threads.submit(self._prepare, message)
                continue
            if isinstance(message, Cancel):
                self._active_jobs.discard(message.job_id)
            self._inbox.put(message)

    def serve(self, model: Loader | Embedder, draft: DraftLoader | None = None) -> None:
        loops: list[DecodeLoop | EmbedLoop] = []
        if isinstance(model, Loader):
            self._draft_warnings = check_pairing(model, draft.loader) if draft else []
            self._decode_loop = DecodeLoop(model, self._spec, self.outgoing.add, draft)
            self._loader, self._admission = model, Admission(model, self._model_name, self._decode_loop.logits_device)
            loops.append(self._decode_loop)
        if isinstance(model, Embedder):
            self._embed_loop = EmbedLoop(model, self._spec, self.outgoing.add)
            loops.append(self._embed_loop)
            if self._loader is None:
                self._embed_loop.trial_pass()
        threaded = [each for each in (model, draft) if isinstance(each, ThreadSetter)]
        threads = AdaptiveThreads([] if self._settings.num_threads else threaded, num_usable_cores())
        self._channel.send(Loaded(self._describe(model)))
        while True:
            while not (any(loop.has_work for loop in loops) and self._inbox.empty()):
                if not any(loop.has_work for loop in loops):
                    self.outgoing.flush()
                self._handle(self._inbox.get(), loops)
            threads.adapt()
            for loop in loops:
                if loop.has_work:
                    loop.step()

    def _handle(
        self, message: Cancel | StopReplies | tuple[int, RequestState | EmbedJob], loops: list[DecodeLoop | EmbedLoop]
    ) -> None:
        match message:
            case Cancel(job_id):
                self.outgoing.forget(job_id)
                for loop in loops:
                    loop.drop(job_id)
            case StopReplies(user) if self._loader:
                self._decode_loop.stop_replies(user)
            case (job_id, RequestState() as state) if job_id in self._active_jobs:
                self._decode_loop.add(job_id, state)
            case (job_id, EmbedJob() as job) if job_id in self._active_jobs and self._embed_loop:
                self._embed_loop.add(job_id, job)

    def _describe(self, model: Loader | Embedder) -> ModelInfo:
        if isinstance(model, Loader):
            context, chat_format, warnings = (
                model.capacity.context_length,
                model.chat_format,
                vocabulary_warnings(model),
            )
        elif isinstance(model, Embedder):
            context, chat_format, warnings = model.embedding_capacity.max_tokens, ChatFormat(), []
        else:
            raise TypeError(f"{type(model).__name__} lacks part of the Loader contract; docs/loaders.md lists it")
        chat_format = chat_format.overridden_by(self._settings.chat_template)
        if isinstance(model, Loader):
            chat_format = replace(chat_format, tool_tokens=model.vocabulary.tool_tokens())
        if self._settings.context_length > context:
            warnings.append(f"The context is lowered to {context} tokens, the most that this model takes.")
        width = model.embedding_capacity.width if isinstance(model, Embedder) else None
        num_slots = model.capacity.num_slots if isinstance(model, Loader) else 1
        warnings = [*model.warnings, *warnings, *self._draft_warnings]
        info = ModelInfo(self._spec.name, model.device, context, chat_format, tuple(warnings), width, num_slots)
        return replace(info, sees=model.sees, why_blind=model.why_blind) if isinstance(model, PictureReader) else info

    def _prepare(self, submit: Submit) -> None:
        if submit.job_id not in self._active_jobs:
            return
        self._channel.send(Preparing(submit.job_id, is_under_way=True))
        try:
            self._start(submit)
        except BaseException as error:  # The pool would swallow it, and the request would hang.
            self._channel.send(JobOutput(submit.job_id, explain_failure(error, self._spec)))
        self._channel.send(Preparing(submit.job_id, is_under_way=False))

    def _start(self, submit: Submit) -> None:
        if isinstance(submit.task, Embed):
            if self._embed_loop is None:
                message = f"The {self._spec.name} loader gives no embeddings. Load a model with --embedding-model."
                raise GramaryeError(ErrorCode.UNSUPPORTED, message, "model")
            self._inbox.put((submit.job_id, self._embed_loop.prepare(submit.task.texts, submit.task.truncates)))
            return
        if self._loader is None:
            message = "This is an embedding model, and it cannot write text. Load a language model beside it."
            raise GramaryeError(ErrorCode.UNSUPPORTED, message, "model")
        on_progress = partial(self._channel.send, Preparing(submit.job_id, is_under_way=True))
        match submit.task:
            case GenerationRequest():
                self._inbox.put((submit.job_id, self._admission.admit(submit.task, on_progress)))
            case Tokenize(text, add_bos, pictures=pictures, user=user) if pictures:
                ids = self._admission.tokenize_with_pictures(text, pictures, user, on_progress)
                self._channel.send(JobOutput(submit.job_id, self._loader.vocabulary.with_bos(ids) if add_bos else ids))
            case Tokenize():
                self._channel.send(JobOutput(submit.job_id, _tokenize(self._loader, submit.task)))
            case MatchTexts(constraint, texts):
                matcher = self._admission.matchers.start(constraint).matcher
                self._channel.send(JobOutput(submit.job_id, [matcher.match(text) for text in texts]))
            case Decode(token_ids):
                text = self._loader.vocabulary.spell(token_ids).decode(errors="replace")
                self._channel.send(JobOutput(submit.job_id, text))


def _tokenize(loader: Loader, task: Tokenize) -> list[int] | list[Token]:
    vocabulary, ids = loader.vocabulary, loader.tokenize(task.text)
    ids = vocabulary.with_bos(ids) if task.add_bos else ids
    return [Token(i, vocabulary.written(i), i in vocabulary.special_tokens) for i in ids] if task.with_pieces else ids


class MessageBuffer:
    """Batches the worker's messages, because each write wakes the server, which takes a core from the model.

    Only the middle of a reply is delayed. Its start, its first text and its end are sent before the next pass.
    """

    def __init__(self, send: Callable[..., None], clock: Callable[[], float] = time.monotonic) -> None:
        self._send = send
        self._clock = clock
        self._messages: list[JobOutput | StepBegan] = []
        self._streaming: set[int] = set()
        self._due = math.inf

    def add(self, message: JobOutput | StepBegan) -> None:
        self._messages.append(message)
        self._due = min(self._due, self._clock() + MAX_DELAY_SECONDS)
        if isinstance(message, StepBegan):
            if message.is_encoding or self._clock() + message.expected_seconds >= self._due:
                self.flush()
        elif isinstance(message.output, TextDelta | ReasoningDelta | CallText):
            if message.job_id not in self._streaming:
                self._streaming.add(message.job_id)
                self._due = -math.inf
        elif not isinstance(message.output, TokenScore):
            self._due = -math.inf

    def forget(self, job_id: int) -> None:
        self._streaming.discard(job_id)

    def flush(self) -> None:
        messages, self._messages, self._due = self._messages, [], math.inf
        if messages:
            self._send(*messages)
