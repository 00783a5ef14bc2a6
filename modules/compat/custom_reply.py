"""A reply that an extension's custom_generate_reply writes in place of the model."""

import inspect
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import (
    Engine,
    EventStream,
    Finished,
    GenerationRequest,
    Rewritten,
    Started,
    TextDelta,
    Usage,
)
from modules.conversation.chat import Prompt
from modules.plugins.extension import Extension
from modules.plugins.hooks import call_fitted, run_hook
from modules.serving.hooks import RequestHooks, one_text

_HOOK = "custom_generate_reply"
_NUM_OLD_PARAMETERS = 5  # Before is_chat, and counting the seed.


async def custom_reply(
    turn: RequestHooks, extension: Extension, engine: Engine, request: GenerationRequest, original: Prompt
) -> EventStream:
    if request.constraint or (request.calls and request.calls.is_required):
        message = (
            f"The extension {extension.name} writes replies itself ({_HOOK}), so no constraint can be enforced. "
            "Leave the constraint out, or switch the extension off."
        )
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)
    question = request.prompt if isinstance(request.prompt, str) else await engine.decode(request.prompt)
    steps = _steps(turn, extension, question, original if isinstance(original, str) else question, request)
    text = ""
    yield Started()
    while (longer := await turn.guarded(extension, _HOOK, partial(run_hook, lambda: next(steps, None)))) is not None:
        if longer != text:
            yield TextDelta(longer[len(text) :]) if longer.startswith(text) else Rewritten(longer)
        text = longer
    if extension.status == "on":
        counts = [len(await engine.tokenize(each)) for each in (question, text)]
        yield Finished("stop", None, Usage(num_prompt_tokens=counts[0], num_completion_tokens=counts[1]))
        return
    yield Rewritten("")  # It failed, and the model takes over.
    async with aclosing(engine.generate(request)) as events:
        async for event in events:
            if not isinstance(event, Started):
                yield event


def _steps(
    turn: RequestHooks, extension: Extension, question: str, original: str, request: GenerationRequest
) -> Iterator[str]:
    hook = getattr(extension.module, _HOOK)
    names = inspect.signature(hook).parameters.keys() - {"is_chat", "kwargs"}
    seed = [turn.state["seed"]] * ("seed" in names or len(names) >= _NUM_OLD_PARAMETERS)
    texts = call_fitted(
        hook, question, original, *seed, turn.state, list(request.settings.stop), is_chat=request.is_chat
    )
    for text in [texts] if isinstance(texts, str) else texts:
        yield one_text(text, turn.state)
