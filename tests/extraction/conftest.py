from contextlib import aclosing

import pytest

from modules.contracts.loader import LoadPlan, LoadSettings
from modules.engine.supervisor import Supervision, Supervisor
from modules.grammar.service import GrammarService
from modules.serving.responder import Responder
from tests.support.scripted_loader import SPEC


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def responder():
    async with aclosing(GrammarService()) as grammars, aclosing(Responder(grammars)) as responder:
        yield responder


@pytest.fixture(scope="module")
async def engine(scripted_model):
    plan = LoadPlan(SPEC, scripted_model, LoadSettings(num_slots=2))
    async with aclosing(Supervisor(plan, Supervision())) as supervisor:
        yield supervisor
