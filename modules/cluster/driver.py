"""The process that is connected to Ray. To the server it is a worker like any other."""

import asyncio
import logging
import os
import pickle
from dataclasses import replace

from ray.serve.handle import DeploymentHandle

from modules.cluster.application import Application
from modules.cluster.forwarding import forward
from modules.cluster.messages import Deploy, Undeploy
from modules.cluster.roll_call import RollCaller, ask_all
from modules.contracts.errors import as_coded
from modules.contracts.generation import ModelInfo
from modules.contracts.loader import LoadPlan
from modules.engine.messages import Cancel, Exiting, JobOutput, Loaded, Output, StopReplies, Submit
from modules.isolation.channel import Channel
from modules.isolation.racing import first_of

logger = logging.getLogger(__name__)


def main(channel: Channel) -> None:
    deploy, plan = pickle.loads(channel.receive()), pickle.loads(channel.receive())
    asyncio.run(Driver(channel, deploy, plan).run())


class Driver:
    _handle: DeploymentHandle

    def __init__(self, channel: Channel, deploy: Deploy, plan: LoadPlan) -> None:
        self._channel = channel
        self._deploy = deploy
        self._application = Application(deploy, plan)
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._stops: set[asyncio.Task[object]] = set()

    async def run(self) -> None:
        try:
            await first_of(self._listen(), self._serve())
        except Exception as error:
            self._channel.send(Exiting(as_coded(error)))
        for job in self._jobs.values():
            job.cancel()
        try:
            await self._application.delete()
        except Exception:
            logger.exception("The deployment could not be deleted")
        os._exit(0)  # A normal exit would wait for threads that are stuck in Ray.

    async def _listen(self) -> None:
        while True:
            match pickle.loads(await asyncio.to_thread(self._channel.receive)):
                case Submit() as submit:
                    self._jobs[submit.job_id] = asyncio.create_task(self._forward(submit))
                case Cancel(job_id) if job_id in self._jobs:  # The supervisor ends every job with it.
                    self._jobs.pop(job_id).cancel()
                case StopReplies(user):
                    stopping = asyncio.create_task(ask_all(self._handle, "stop_replies", user))
                    self._stops.add(stopping)
                    stopping.add_done_callback(self._stops.discard)
                case Undeploy():
                    return

    async def _serve(self) -> None:
        self._handle = await self._application.submit()
        caller = RollCaller(self._handle, self._deploy, self._channel.send)
        await asyncio.gather(caller.keep_calling(), self._announce(caller))

    async def _announce(self, caller: RollCaller) -> None:
        await self._application.wait_until_loaded()
        await caller.call()
        self._channel.send(Loaded(await self._describe()))

    async def _describe(self) -> ModelInfo:
        """The nodes may differ, and a request must fit whichever it reaches."""
        while not (infos := [each for each in await ask_all(self._handle, "describe") if isinstance(each, ModelInfo)]):
            await asyncio.sleep(1)  # The router may not know of the replicas yet.
        warnings = [*(warning for info in infos for warning in info.warnings), *await self._application.warnings()]
        return replace(
            min(infos, key=lambda info: info.context_length),
            warnings=tuple(dict.fromkeys(warnings)),
            num_slots=min(info.num_slots for info in infos) * self._deploy.cluster.num_replicas,
        )

    async def _forward(self, submit: Submit) -> None:
        def deliver(outputs: list[Output]) -> None:
            self._channel.send(*(JobOutput(submit.job_id, output) for output in outputs))

        await forward(self._handle, submit.task, deliver)
