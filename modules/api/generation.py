"""Starts the replies that a body asks for. Every wire format comes through here."""

from dataclasses import replace

from starlette.responses import Response

from modules.access.redaction import model_name
from modules.api.bodies import GenerationBody
from modules.api.delivery import Delivery, Encoder
from modules.api.services import Services
from modules.contracts.generation import Engine, ReplySettings


def generate(services: Services, body: GenerationBody, encoder: Encoder) -> Response:
    async def get_engine() -> Engine:
        name, engine = await services.host.find(body.model)
        encoder.model = model_name(name)
        return engine

    settings, constraint = body.settings(services.callers_data()), body.constraint()
    streams = [
        services.responder.respond(get_engine, prompt, _for_choice(settings, index), constraint)
        for prompt in body.prompts(services.callers_data())
        for index in range(body.n)
    ]
    return Delivery(streams, encoder, body.stream)


def _for_choice(settings: ReplySettings, index: int) -> ReplySettings:
    """With one seed, the choices would all be the same."""
    seed = settings.sampling.seed
    if seed is None or seed == -1 or not index:
        return settings
    return replace(settings, sampling=settings.sampling.model_copy(update={"seed": (seed + index) % 2**64}))
