"""The responder that the server uses, so that replies to the page and to the API are bounded and counted alike."""

from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import replace

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import ArgumentsDelta, EventStream, Finished, ReasoningDelta, ReplySettings, TextDelta
from modules.conversation.chat import Chat, Infill, Prompt
from modules.grammar.service import GrammarService
from modules.plugins.manager import ExtensionManager
from modules.serving.extended_responder import ExtendedResponder
from modules.serving.hooks import Place, RequestHooks
from modules.serving.metrics import CANCELLED, Monitor, RequestStats
from modules.serving.request_context import RequestContext, current_request, redact, redacted, working_for
from modules.serving.responder import EngineSource


class ObservedResponder(ExtendedResponder):
    def __init__(self, grammars: GrammarService, monitor: Monitor, extensions: ExtensionManager | None = None) -> None:
        super().__init__(grammars, extensions)
        self._monitor = monitor

    async def respond(
        self,
        get_engine: EngineSource,
        prompt: Prompt,
        settings: ReplySettings,
        constraint: Constraint | None,
        turn: RequestHooks | Place = "api",
    ) -> EventStream:
        visit = current_request()
        if visit is None or not visit.holds_place:  # The page's replies outlive the HTTP requests that ask for them.
            visit = RequestContext("page", user=settings.user)
        settings = replace(settings, user=visit.user)
        visit.num_replies += 1
        report = RequestStats(visit.route, texts={"prompt": _shown(prompt)})
        written: list[str] = []
        try:
            with self._place_for(visit):
                async with aclosing(super().respond(get_engine, prompt, settings, constraint, turn)) as events:
                    async for event in events:
                        report.take(event)
                        if self._monitor.logs_text and isinstance(event, TextDelta | ReasoningDelta | ArgumentsDelta):
                            written.append(event.text)
                        if isinstance(event, Finished):
                            yield replace(event, warnings=tuple(map(redact, event.warnings)))
                        else:
                            yield event
        except Exception as error:
            with working_for(visit):
                coded = as_coded(error)
            report.fail(coded)
            raise redacted(coded) from error  # Chats and extractions store it, and can be downloaded.
        except BaseException:
            report.end(ErrorCode.MODEL_UNLOADED if self._monitor.queue.closed.is_set() else CANCELLED)
            raise
        finally:
            report.texts["reply"] = "".join(written)
            with working_for(visit):
                self._monitor.record(report)

    def _place_for(self, visit: RequestContext) -> AbstractContextManager[None]:
        queue = self._monitor.queue
        if visit.num_replies > (limit := queue.limit_for(visit.user)):  # No retry would help.
            message = f"It asks for more replies than the {limit} that --max-queue or --max-user-queue allows. Lower n."
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "n")
        return nullcontext() if visit.holds_place and visit.num_replies == 1 else queue.place(visit.user)


def _shown(prompt: Prompt) -> object:
    if isinstance(prompt, Chat):
        return [dict(message) for message in prompt.messages]
    return [prompt.before, prompt.after] if isinstance(prompt, Infill) else prompt
