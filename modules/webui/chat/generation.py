"""The generation of an assistant message: rounds of tool calls with their approval, and then the answer."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Literal, cast

from modules.contracts.constraints import Constraint
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import Event, Finished
from modules.conversation.chat import Chat, ToolUse
from modules.conversation.prompt import RenderedChat
from modules.conversation.reasoning import USUAL_TAGS, unless_in_grammar
from modules.conversation.result import GenerationResult
from modules.conversation.tool_calls import results_in_question
from modules.isolation.child import first_of
from modules.store.chat_records import MessageBody, ReplyMetadata, ToolCall, ToolStep
from modules.webui.chat.prompt import ChatRequest
from modules.webui.chat.tools import ToolRunner
from modules.webui.generation import GenerationInput, LiveGeneration, Renderer

_MAX_ROUNDS = 8
# A shorter result, such as a roll of dice, may repeat by chance and is not taken for a loop.
_MIN_REPEATED_CHARACTERS = 200
MAX_CALLS_IN_ROUND = 16
MAX_APPROVAL_SECONDS = 3600.0
_DISPLAY_SECONDS_AFTER_STOP = 2.0

Decision = Literal["allow", "always-allow", "refuse"]


class ChatGeneration(LiveGeneration):
    """`result` and `facts` are those of the current round; `body` is the whole message."""

    def __init__(self, request: ChatRequest, prefix: MessageBody, tool_runner: ToolRunner) -> None:
        super().__init__(request.generation_input(prefix))
        self.prefix = prefix
        self.facts = replace(self.facts, model=request.model.name)
        self._request = request
        self._tools = tool_runner
        # The message as it stood before the current round.
        self._earlier = replace(prefix, steps=tuple(step.settled() for step in prefix.steps), visible_html="")
        # The reasoning before each step, and then that before the content. Later rounds have it in their prompt.
        self._thoughts = _stored_thoughts(prefix)
        self._ended_with_calls = False
        self._waiting: tuple[ToolCall, asyncio.Future[Decision]] | None = None
        self._warnings: tuple[str, ...] = ()
        self._pictures_warning = ""  # Each round replaces this warning, since a tool may have added pictures.
        # The ids of calls with a cut or altered argument. These need approval even if the tool is trusted.
        self._altered_calls: set[str] = set()

    @property
    def body(self) -> MessageBody:
        earlier, steps = self._earlier, self._earlier.steps
        is_verbatim = earlier.content or self._constraint
        content = earlier.content + (self.result.text if is_verbatim else self.result.text.lstrip())
        reasoning = earlier.reasoning + self.result.reasoning
        if calls := tuple(ToolCall(call.call_id, call.name, call.arguments) for call in self.result.calls):
            content, steps = "", (*steps, ToolStep(content, calls))
        facts = self._total_facts()
        warnings = filter(None, [*self._warnings, self._pictures_warning, *facts.warnings])
        return replace(
            earlier,
            content=content,
            reasoning=reasoning,
            steps=tuple(step.settled() for step in steps) if self.has_ended else steps,
            facts=replace(facts, warnings=tuple(dict.fromkeys(warnings))),
        )

    @property
    def has_written(self) -> bool:
        """Whether the model has written anything in the current round."""
        return bool(self.result.text or self.result.reasoning or self.result.calls)

    async def run(self, generate: Callable[[], Awaitable[None]], render: Renderer) -> None:
        request = await self._request.with_prompt_hooks()
        self._warnings += request.warnings
        await self._refresh_tools()
        for _ in range(_MAX_ROUNDS):
            self.input, self._ended_with_calls = await self._next_input(request, self._tools.tool_use), False
            if self._earlier.content:
                self._split_start(await render(cast(Chat, self.input.prompt)))
            await generate()
            if not (self._ended_with_calls and await self._run_calls()):
                return
            if _only_repeats(self._earlier.steps):
                break
        else:
            self._warnings += (f"After {_MAX_ROUNDS} rounds of calls, the model had to answer without tools.",)
        last = await self._next_input(request, None)
        chat = cast(Chat, last.prompt)
        self.input = replace(last, prompt=replace(chat, messages=results_in_question(chat.messages)))
        await generate()

    def add(self, event: Event) -> None:
        super().add(event)
        if isinstance(event, Finished) and event.reason == "tool_calls":
            indexes = {value.call_index for value in event.altered_values}
            self._altered_calls = {
                call.call_id for index, call in enumerate(self.result.calls) if indexes & {index, None}
            }
            self._end_round()

    async def decide(self, call_id: str, decision: Decision) -> None:
        if self._waiting is None or self._waiting[0].id != call_id or self._waiting[1].done():
            raise no_longer_waiting()
        call, answer = self._waiting
        answer.set_result(decision)
        self._update_call(call)  # Takes the call out of the "waiting" state.
        if decision == "always-allow":
            await self._tools.trust(call)

    async def apply_output_hooks(self) -> None:
        """Runs the extensions' output hooks, which decide how the message is shown. Also after a stop or an error."""
        if (hooks := self._request.hooks) is None:
            return
        try:
            html = await first_of(
                self._request.display_html(self.body.content, self.result.scores), self._display_timeout()
            )
            self._earlier = replace(self._earlier, visible_html=html)
        except GramaryeError as error:
            self._warnings += (error.message,)
        self._warnings += hooks.take_warnings()

    @property
    def _constraint(self) -> Constraint | None:
        hooks = self._request.hooks
        return self.input.constraint or (hooks.constraint if hooks else None)  # A hook may add one.

    async def _next_input(self, request: ChatRequest, tool_use: ToolUse | None) -> GenerationInput:
        shown = await request.shown_pictures(self._earlier)
        self._pictures_warning = shown.warning
        return request.generation_input(self._earlier, shown, tool_use, self._thoughts)

    def _split_start(self, rendered: RenderedChat) -> None:
        """Moves reasoning that the user typed as the reply's start out of the content.

        The engine separates reasoning from the answer only in the text that the model writes.
        """
        if (tags := unless_in_grammar(rendered.reply_format.thought or USUAL_TAGS, self._constraint)) is None:
            return
        before, opening, rest = self._earlier.content.partition(tags.opening.strip())
        thought, closing, answer = rest.partition(tags.closing.strip())
        is_open = bool(rendered.thought and rendered.thought.is_open)
        if before.strip() or not (opening and (closing or is_open)):
            return
        thought, answer = thought.lstrip(), answer.lstrip()
        self._earlier = replace(self._earlier, content=answer, reasoning=self._earlier.reasoning + thought)
        self._thoughts[-1] += thought
        self.input = replace(self.input, settings=replace(self.input.settings, begun_with=answer))

    async def _refresh_tools(self) -> None:
        if self._request.hooks and self._tools.picked:
            self._warnings += tuple(self._tools.set_available(await self._request.hooks.tools()))

    async def _display_timeout(self) -> str:
        """Returns soon after Stop, so that a slow output hook cannot hold the chat."""
        await self.stop_requested.wait()
        await asyncio.sleep(_DISPLAY_SECONDS_AFTER_STOP)
        return ""

    def _total_facts(self) -> ReplyMetadata:
        old = self._earlier.facts
        new = self._with_earlier_models(old) if old else self.facts
        if new.error and not self.result.text and (old is None or old.state != "writing"):
            return replace(old or ReplyMetadata(), error=new.error)
        if old is None or old.state == "writing":
            return new
        return replace(new, num_tokens=old.num_tokens + new.num_tokens, seconds=old.seconds + new.seconds)

    def _with_earlier_models(self, old: ReplyMetadata) -> ReplyMetadata:
        """Returns the facts with model names. A model that continues a reply is named only once it has added to it."""
        if old.model and not (self.has_written and old.model != self.facts.model):
            return replace(
                self.facts, model=old.model, earlier_models=old.earlier_models, has_own_model=old.has_own_model
            )
        return replace(self.facts, earlier_models=tuple(old.models))

    def _end_round(self) -> None:
        """Moves the round's output into `_earlier`. The constraint is only for the answer, so its status is reset."""
        body, fresh = self.body, replace(LiveGeneration(self.input).facts, model=self.facts.model)
        # The message counts as failed until a later round finishes it.
        so_far = replace(self._total_facts(), state="failed", constraint=fresh.constraint)
        reasoning = body.reasoning and f"{body.reasoning.rstrip()}\n\n"
        self._warnings += self.facts.warnings
        self._thoughts[-1:] = [self._thoughts[-1] + self.result.reasoning, ""]
        self._earlier, self.facts = replace(body, reasoning=reasoning, facts=so_far), fresh
        self.result, self._ended_with_calls = GenerationResult(), True

    async def _run_calls(self) -> bool:
        """Returns False if the generation cannot go on."""
        for index, call in enumerate(self._earlier.steps[-1].calls):
            if index >= MAX_CALLS_IN_ROUND:
                result = f"Error: Only {MAX_CALLS_IN_ROUND} calls are run at a time."
                self._update_call(replace(call, state="failed", result=result))
            elif (decision := await self._await_decision(call)) is None:
                self._warnings += ("Nobody approved or refused the call in time. Continue the reply, or regenerate.",)
                self.facts = replace(self.facts, state="stopped")
                return False
            elif decision == "refuse":
                self._update_call(
                    replace(call, state="refused", result="The user refused this call. Go on without it.")
                )
            else:
                self._update_call(replace(call, state="running"))
                self._update_call(await self._tools.run(call))
        return True

    async def _await_decision(self, call: ToolCall) -> Decision | None:
        """Returns None if the user does not decide in time."""
        if call.id not in self._altered_calls and not await self._tools.needs_approval(call):
            return "allow"
        self._waiting = call, asyncio.get_running_loop().create_future()
        self._update_call(replace(call, state="waiting"))
        try:
            async with asyncio.timeout(MAX_APPROVAL_SECONDS):
                decision = await self._waiting[1]
        except TimeoutError:
            return None
        await self._refresh_tools()  # The owner may have removed the tool during the wait.
        return decision

    def _update_call(self, changed: ToolCall) -> None:
        *others, step = self._earlier.steps
        calls = tuple(changed if call.id == changed.id else call for call in step.calls)
        self._earlier = replace(self._earlier, steps=(*others, replace(step, calls=calls)))
        self.notify()


def _only_repeats(steps: Sequence[ToolStep]) -> bool:
    """Whether the last round repeated the calls of the round before, and got the same long results."""
    outcomes = [[(call.name, call.arguments, call.result) for call in step.calls] for step in steps[-2:]]
    are_long = all(len(call.result) >= _MIN_REPEATED_CHARACTERS for call in steps[-1].calls)
    return len(outcomes) == 2 and outcomes[0] == outcomes[1] and are_long


def _stored_thoughts(body: MessageBody) -> list[str]:
    """Returns the reasoning for each step and the content. A saved message has one text, which its last part gets."""
    thoughts = [""] * (len(body.steps) + 1)
    # The reasoning is left out of an edited message, where it led to another answer, and out of an imported one, where
    # it may hold hidden messages.
    if body.facts and body.facts.num_tokens:
        thoughts[-2 if body.steps and not body.content else -1] = body.reasoning
    return thoughts


def no_longer_waiting() -> GramaryeError:
    return GramaryeError(ErrorCode.NOT_FOUND, "This call no longer waits for approval.")
