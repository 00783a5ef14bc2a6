"""From a server's address to a plan: which kind of server it is, and which of its models to use."""

import os
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from urllib.parse import urlsplit

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.loader import DEFAULT_CONTEXT_LENGTH, Purpose
from modules.models.inspection.report import join_names
from modules.models.matching import best_matches
from modules.models.settings import KEY_VARIABLE, Secret, Values, read_key
from modules.serving.outside.connection import KEY_ADVICE, Connection
from modules.serving.outside.dialect import Dialect, ListedModel, ModelList, ServedModel
from modules.serving.outside.gpu_servers import SglangDialect, TensorRtDialect, VllmDialect
from modules.serving.outside.llama_server import LlamaServerDialect
from modules.serving.outside.ollama import OllamaDialect, RunningModels
from modules.serving.outside.peer import GramaryeDialect

# Keyed by the `owned_by` field in /v1/models. Ollama is missing, since it puts the model's namespace there.
_DIALECTS: dict[str, type[Dialect]] = {
    "vllm": VllmDialect,
    "sglang": SglangDialect,
    "tensorrt_llm": TensorRtDialect,
    "llamacpp": LlamaServerDialect,
    "gramarye": GramaryeDialect,
}
_LOCAL_SETTINGS = ("loader", "lora", "chat_template", "model_draft")


@dataclass(frozen=True)
class OutsidePlan:
    address: str
    key: Secret | None
    dialect: type[Dialect]
    model: ServedModel
    purpose: Purpose
    warnings: tuple[str, ...]

    @property
    def alias(self) -> str:
        """The server's own name for the model. If that is a path, only its last part."""
        path = PureWindowsPath(self.model.name)  # This class accepts both kinds of slash.
        return path.name if path.root else self.model.name


async def discover(address: str, values: Values, purpose: Purpose, seconds: float, keyed_server: str) -> OutsidePlan:
    """`purpose` is what the model is wanted for. It is used if the server does not report one."""
    address = address.strip().rstrip("/")
    check_address(address)
    if name := next((name for name in _LOCAL_SETTINGS if values.get(name)), None):
        message = f"{name} is for a model on this machine. Leave it out, and set it on the server at {address}."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message, name)
    from_variable = os.environ.get(KEY_VARIABLE, "") if address == keyed_server.strip().rstrip("/") else ""
    key = values.get("api_key") or read_key(from_variable, KEY_VARIABLE)
    async with aclosing(Connection(address, key)) as connection:
        listed = (await connection.ask(ModelList, "/v1/models", seconds=seconds)).data
        if not listed:
            raise connection.error(ErrorCode.MODEL_NOT_FOUND, "has no model. Load one there.")
        kind = _DIALECTS.get(listed[0].owned_by) or await _other_dialect(connection, seconds)
        dialect = kind(connection, seconds, ServedModel("", values.get("ctx_size", 0)))
        name = values.get("served_model")
        chosen = _named(connection, listed, name) if name else await dialect.choose(listed, purpose)
        model = await dialect.describe(chosen)
        warnings = []
        if not (name or kind.is_gramarye) and len(listed) > 1:
            names = connection.quote(join_names(each.id for each in listed))
            warnings.append(
                f"The server has {names}. {connection.quote(model.name)} is used; served_model picks another."
            )
    lengths = list(filter(None, [model.context_length, values.get("ctx_size")]))
    if not lengths:
        warnings.append(f"The server does not say its context, so {DEFAULT_CONTEXT_LENGTH:,} is assumed. Set ctx_size.")
    num_slots = values.get("parallel") or max(1, model.num_slots)
    model = replace(model, context_length=min(lengths, default=DEFAULT_CONTEXT_LENGTH), num_slots=num_slots)
    return OutsidePlan(address, key, kind, model, model.purpose or purpose, tuple(warnings))


def check_address(address: str) -> None:
    """No message quotes the address, since it may hold a key."""
    if "@" in address:
        message = f"A key in the address would be shown wherever that is. {KEY_ADVICE}"
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "model_name")
    try:
        parts = urlsplit(address)
        is_valid = bool(parts.hostname and parts.hostname.encode("idna")) and parts.port != 0 and address.isprintable()
    except ValueError:
        is_valid = False
    if not is_valid:
        message = "The server's address has no valid host and port. Write it as in http://localhost:8000/v1."
        raise GramaryeError(ErrorCode.INVALID_PARAMETER, message, "model_name")


async def _other_dialect(connection: Connection, seconds: float) -> type[Dialect]:
    """Detects Ollama by its own API. Behind a proxy that hides that API, it is treated as a generic server."""
    found = await Dialect(connection, seconds, ServedModel("")).ask_if_served(RunningModels, "/api/ps")
    return OllamaDialect if found else Dialect


def _named(connection: Connection, listed: list[ListedModel], name: str) -> ListedModel:
    by_id = {each.id: each for each in listed}
    if len(matches := best_matches(name, by_id)) == 1:
        return by_id[matches[0]]
    problem = f"has no single model named {name[:200]}. Give one of these as served_model: {join_names(by_id)}."
    raise connection.error(ErrorCode.MODEL_NOT_FOUND, problem, "served_model")
