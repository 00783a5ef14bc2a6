"""Passes one job to a replica, and its outputs back."""

from collections.abc import Callable

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from modules.contracts.errors import ErrorCode, GramaryeError, as_coded
from modules.contracts.generation import Started
from modules.engine.messages import Output, Task

MAX_ATTEMPTS = 3  # A job that outlives this many replicas may be what kills them.


async def forward(handle: DeploymentHandle, task: Task, deliver: Callable[[list[Output]], None]) -> None:
    """A job whose replica dies before it has given anything is sent again."""
    has_started = has_output = False
    for attempt in range(1, MAX_ATTEMPTS + 1):
        response = handle.options(stream=True).run.remote(task)
        try:
            async for outputs in response:
                deliver([output for output in outputs if not (has_started and isinstance(output, Started))])
                has_started = True
                has_output |= not isinstance(outputs[-1], Started)
            return
        except Exception as error:
            is_lost = isinstance(error, RayError | RayServeException) and not isinstance(error, RayTaskError)
            if not is_lost or has_output or attempt == MAX_ATTEMPTS:
                deliver([_lost(error) if is_lost else as_coded(error)])
                return
        finally:
            response.cancel()


def _lost(error: Exception) -> GramaryeError:
    return GramaryeError(
        ErrorCode.WORKER_CRASHED,
        f"The replica that had this request was lost ({type(error).__name__}). Try again; if it keeps happening, "
        "check the nodes' memory, and run with --verbose to see Ray's log.",
    )
