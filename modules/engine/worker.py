"""The worker process: owns one loaded model and runs the decode loop on its main thread."""

import os
import pickle
import pkgutil
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from modules.contracts.generation import GenerationRequest, ModelInfo
from modules.contracts.loader import Loader, LoadPlan
from modules.engine.admission import Admission
from modules.engine.decode_loop import DecodeLoop
from modules.engine.health import explain, vocabulary_warnings
from modules.engine.messages import Cancel, Decode, Exiting, JobOutput, Judge, Loaded, Preparing, Submit, Tokenize
from modules.engine.reply import Reply
from modules.isolation.channel import Channel

_NUM_ADMISSION_THREADS = 4


def main(channel: Channel) -> None:
    plan: LoadPlan = pickle.loads(channel.receive())
    worker = Worker(channel, plan)
    # Listening starts before the load, so that the server's death is noticed during it.
    threading.Thread(target=worker.listen, daemon=True).start()
    try:
        worker.serve(pkgutil.resolve_name(plan.spec.factory)(plan.path, plan.settings))
    except BaseException as error:  # Also a Rust panic.
        channel.send(Exiting(explain(error, plan.spec)))
    finally:
        os._exit(1)  # A normal exit would wait for threads and for a device that may be hung.


class Worker:
    _loader: Loader
    _admission: Admission

    def __init__(self, channel: Channel, plan: LoadPlan) -> None:
        self._channel = channel
        self._spec = plan.spec
        self._settings = plan.settings
        self._preparers = ThreadPoolExecutor(_NUM_ADMISSION_THREADS)
        self._inbox: queue.SimpleQueue[Cancel | tuple[int, Reply]] = queue.SimpleQueue()
        self._wanted: set[int] = set()  # The supervisor ends every job with Cancel, finished or not.

    def listen(self) -> None:
        while True:
            message = pickle.loads(self._channel.receive())
            if isinstance(message, Submit):
                self._wanted.add(message.job_id)
                self._preparers.submit(self._prepare, message)
            else:
                self._wanted.discard(message.job_id)
                self._inbox.put(message)

    def serve(self, loader: Loader) -> None:
        self._loader = loader
        self._admission = Admission(loader)
        loop = DecodeLoop(loader, self._spec, self._channel.send)
        warnings = (*loader.warnings, *vocabulary_warnings(loader))
        if self._settings.context_length > loader.capacity.context_length:
            warnings += (f"--ctx-size is lowered to {loader.capacity.context_length}, the most that this model takes.",)
        info = ModelInfo(self._spec.name, loader.device, loader.capacity.context_length, loader.chat_format, warnings)
        self._channel.send(Loaded(info))
        while True:
            while not (loop.has_work and self._inbox.empty()):
                message = self._inbox.get()
                if isinstance(message, Cancel):
                    loop.drop(message.job_id)
                elif message[0] in self._wanted:
                    loop.add(*message)
            loop.step()

    def _prepare(self, submit: Submit) -> None:
        if submit.job_id not in self._wanted:
            return
        self._channel.send(Preparing(submit.job_id, is_under_way=True))
        try:
            match submit.task:
                case GenerationRequest():
                    self._inbox.put((submit.job_id, self._admission.admit(submit.task)))
                case Tokenize(text):
                    self._channel.send(JobOutput(submit.job_id, self._loader.tokenize(text)))
                case Judge(constraint, texts):
                    matcher, _ = self._admission.matchers.start(constraint)
                    self._channel.send(JobOutput(submit.job_id, [matcher.judge(text) for text in texts]))
                case Decode(token_ids):
                    text = self._loader.vocabulary.spell(token_ids).decode(errors="replace")
                    self._channel.send(JobOutput(submit.job_id, text))
        except BaseException as error:  # The pool would keep it to itself, and the request would hang.
            self._channel.send(JobOutput(submit.job_id, explain(error, self._spec)))
        self._channel.send(Preparing(submit.job_id, is_under_way=False))
