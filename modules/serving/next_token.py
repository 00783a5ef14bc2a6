"""Looks one token ahead, for the page's chart and the API's logits route."""

from contextlib import aclosing
from dataclasses import replace

from modules.contracts.constraints import Constraint
from modules.contracts.generation import ReplySettings, Scoring, TokenScore
from modules.serving.extended_responder import ExtendedResponder
from modules.serving.responder import EngineSource


async def score_next_token(
    responder: ExtendedResponder,
    get_engine: EngineSource,
    prompt: str,
    settings: ReplySettings,
    constraint: Constraint | None,
    *,
    num_top: int,
) -> TokenScore | None:
    """None if the constraint is complete and lets nothing follow."""
    settings = replace(settings, max_tokens=1, scoring=Scoring(num_top, with_odds=True))
    async with aclosing(responder.respond(get_engine, prompt, settings, constraint, "peek")) as events:
        scores = [event async for event in events if isinstance(event, TokenScore)]
    return scores[0] if scores else None
