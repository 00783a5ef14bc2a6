from contextlib import aclosing

import pytest

from modules.contracts.loader import LoadPlan, LoadSettings
from modules.engine.supervisor import Supervisor, SupervisorSettings
from modules.grammar.service import GrammarService
from modules.serving.generator import Generator
from modules.serving.metrics import Monitor
from tests.support.scripted_loader import SPEC


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def generator():
    async with aclosing(GrammarService()) as grammars, aclosing(Generator(grammars, Monitor(512))) as generator:
        yield generator


@pytest.fixture(scope="module")
async def engine(scripted_model):
    plan = LoadPlan(SPEC, scripted_model, LoadSettings(num_slots=2))
    async with aclosing(Supervisor(plan, SupervisorSettings())) as supervisor:
        yield supervisor
