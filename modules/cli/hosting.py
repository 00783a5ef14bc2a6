"""Builds the planner, the model host and a job's constraint from the flags, for all commands that use a model."""

from argparse import Namespace
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial

from loaders.registry import GGUF_COPY, MMPROJ, NO_PROJECTOR, Registry
from modules.cli.flags import cluster_settings, models_dir
from modules.contracts.constraints import Constraint, ConstraintKind
from modules.contracts.errors import ErrorCode, GramaryeError
from modules.engine.supervisor import SupervisorSettings
from modules.models.downloads.names import is_server_address
from modules.models.planner import Planner
from modules.models.settings import MODEL_DRAFT, Values, declared_options, validate_settings
from modules.serving.cluster.deployment import ClusterLink, Deployment
from modules.serving.host import HostSettings, ModelHost, OnSwitched
from modules.store.grammar_files import read_constraint
from modules.store.paths import UserData
from modules.store.prompts import read_template_file
from modules.store.settings_files import ModelSettingsFile, last_main_model


async def open_host(stack: AsyncExitStack, flags: Namespace, registry: Registry, on_switched: OnSwitched) -> ModelHost:
    """Closing the stack unloads the models, and ends a cluster that was started for them."""
    supervision = SupervisorSettings(flags.stall_timeout, flags.verbose, idle_seconds=flags.idle_timeout * 60)
    named = filter(None, [flags.model, flags.embedding_model, *flags.also_load])
    keyed_server = next(filter(is_server_address, named), "")
    settings = HostSettings(supervision, flags.drain_timeout, _aliases(flags), flags.embedding_model, keyed_server)
    if cluster := cluster_settings(flags):
        link = await stack.enter_async_context(aclosing(ClusterLink(cluster, flags.verbose)))
        await link.check()
        settings = replace(settings, supervise=partial(Deployment, link))
    return await stack.enter_async_context(aclosing(ModelHost(planner_for(flags, registry), settings, on_switched)))


def planner_for(flags: Namespace, registry: Registry) -> Planner:
    data = UserData(flags.user_data_dir)
    given = {name: value for name, value in vars(flags).items() if name in declared_options(registry)}
    if given.get(MMPROJ.name, "").lower() != NO_PROJECTOR:  # A projector file applies only to --model.
        given.pop(MMPROJ.name, None)
    for option in (MODEL_DRAFT, GGUF_COPY):
        given.pop(option.name, None)
    saved = ModelSettingsFile(data.model_settings)
    return Planner(registry, models_dir(flags), flags.lora_dir or data.loras, saved, validate_settings(given, registry))


def main_model_values(flags: Namespace, registry: Registry) -> Values:
    """The settings that apply to --model alone. The other loading flags apply to every model."""
    template = read_template_file(flags.chat_template_file) if "chat_template_file" in flags else None
    given = {"loader": flags.loader, "lora": getattr(flags, "lora", None), "chat_template": template}
    names = (MMPROJ.name, MODEL_DRAFT.name, GGUF_COPY.name, "served_model")
    given |= {name: getattr(flags, name, None) for name in names}
    return validate_settings({name: value for name, value in given.items() if value is not None}, registry)


def model_or_last(flags: Namespace) -> str:
    if not (model := flags.model or last_main_model(UserData(flags.user_data_dir))):
        raise GramaryeError(ErrorCode.MODEL_NOT_FOUND, "No model has been loaded here before. Name one with --model.")
    return str(model)


def constraint_from(flags: Namespace) -> Constraint | None:
    if not (path := flags.schema or flags.grammar):
        return None
    kind = ConstraintKind.JSON_SCHEMA if flags.schema else flags.format and ConstraintKind(flags.format)
    return replace(read_constraint(path, kind), extra_properties=flags.extra_properties)


def _aliases(flags: Namespace) -> dict[str, str | None]:
    found = {}
    for written in flags.alias:
        alias, _, target = written.partition("=")
        found[alias] = target or None
        if not alias:
            raise GramaryeError(ErrorCode.INVALID_PARAMETER, f"--alias {written} has no name. Write NAME=MODEL.")
    return found
