"""Builds the holder of the models from the flags, for the server and for commands that run a model."""

from argparse import Namespace
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial

from loaders.registry import Registry
from modules.catalog.host import HostSettings, ModelHost, OnSwitched
from modules.cli.cluster_flags import cluster_settings
from modules.cli.model_flags import aliases, planner_for
from modules.cluster.deployment import Deployment
from modules.cluster.link import ClusterLink
from modules.engine.supervisor import Supervision


async def open_host(stack: AsyncExitStack, flags: Namespace, registry: Registry, on_switched: OnSwitched) -> ModelHost:
    """Closing the stack unloads the models, and ends a cluster that was started for them."""
    supervision = Supervision(flags.stall_timeout, flags.verbose, idle_seconds=flags.idle_timeout * 60)
    settings = HostSettings(supervision, flags.drain_timeout, aliases(flags), flags.embedding_model)
    if cluster := cluster_settings(flags):
        link = await stack.enter_async_context(aclosing(ClusterLink(cluster, flags.verbose)))
        await link.check()
        settings = replace(settings, supervise=partial(Deployment, link))
    return await stack.enter_async_context(aclosing(ModelHost(planner_for(flags, registry), settings, on_switched)))
