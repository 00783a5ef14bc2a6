"""What the server is doing: its models' workers, its downloads and its conversions."""

import secrets

from modules.catalog.inspection.findings import size_text
from modules.webui.calls import Call, Updates
from modules.webui.markup import render
from modules.webui.models.chosen_model import ChosenModel
from modules.webui.shell import Shell
from modules.webui.wiring import widget


class Activity:
    def __init__(self, shell: Shell) -> None:
        self._wiring, self._host, self._jobs = shell.wiring, shell.services.host, shell.services.jobs
        self._run_id = secrets.token_hex(8)  # Tells a page that the server was restarted.
        self._workers = widget(elem_id="model-workers")
        self._job_list = widget(elem_id="model-jobs")
        self._problem = widget(elem_id="activity-problem")
        self.live = (self._workers, self._job_list)

    def wire(self, chosen: ChosenModel) -> None:
        async def act(call: Call) -> Updates:
            if call.action == "choose":
                return await chosen.pick(call, call.field("name"))
            await self._act(call)
            call.run_script("models", "poll")
            return {}

        self._wiring.for_owner([part.submit for part in self.live], act, outputs=chosen.outputs, problem=self._problem)

    def show(self) -> Updates:
        return {
            self._workers: render("model_activity", "workers", self._host.statuses(), size_text),
            self._job_list: render("model_activity", "jobs", self._jobs.all(), size_text),
        }

    def situation(self) -> object:
        """Changes whenever the list of models or the free memory may have."""
        workers = [(status.name, status.state) for status in self._host.statuses()]
        return self._run_id, workers, [job.id for job in self._jobs.all() if job.is_finished]

    async def _act(self, call: Call) -> None:
        match call.action:
            case "unload":
                await self._host.unload(call.field("name"))
            case "dismiss-failure":
                self._host.forget_failed_load(call.field("name"))
            case "cancel":
                await self._jobs.cancel(call.field("job"))
            case "retry":
                self._jobs.retry(call.field("job"))
            case "dismiss":
                self._jobs.dismiss(call.field("job"))
            case "chat":
                self._host.make_main(call.field("name"))
                call.go_to("chat")
