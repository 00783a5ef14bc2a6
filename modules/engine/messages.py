"""The messages between the supervisor and the worker. The very first message is a LoadPlan."""

from dataclasses import dataclass

from modules.contracts.constraints import CompiledConstraint, Verdict
from modules.contracts.errors import GramaryeError
from modules.contracts.generation import Embeddings, Event, GenerationRequest, ModelInfo, Token
from modules.contracts.pictures import Picture
from modules.contracts.users import OWNER


@dataclass(frozen=True)
class Tokenize:
    text: str
    add_bos: bool
    with_pieces: bool = False
    pictures: tuple[Picture, ...] = ()
    user: str = OWNER


@dataclass(frozen=True)
class Decode:
    token_ids: tuple[int, ...]


@dataclass(frozen=True)
class MatchTexts:
    constraint: CompiledConstraint
    texts: tuple[str, ...]


@dataclass(frozen=True)
class Embed:
    texts: tuple[str, ...]
    truncates: bool = False


Task = GenerationRequest | Tokenize | Decode | MatchTexts | Embed
Output = Event | Embeddings | GramaryeError | list[int] | list[Token] | list[Verdict] | str


@dataclass(frozen=True)
class Submit:
    job_id: int
    task: Task


@dataclass(frozen=True)
class Cancel:
    job_id: int


@dataclass(frozen=True)
class StopReplies:
    """Ends each of this user's requests where it is, as if max_tokens were reached."""

    user: str


@dataclass(frozen=True)
class Loaded:
    info: ModelInfo


@dataclass(frozen=True)
class Exiting:
    """The worker could not load, or cannot go on."""

    error: GramaryeError


@dataclass(frozen=True)
class Preparing:
    """Sent before and after a job's admission, so that the watchdog can time it. Each picture restarts the timer."""

    job_id: int
    is_under_way: bool


@dataclass(frozen=True)
class StepBegan:
    """The worker's heartbeat, sent before each forward pass."""

    expected_seconds: float
    is_encoding: bool = False  # The step is the picture encoder's, whose duration is unknown.
    is_drafting: bool = False  # The pass is the draft model's.


@dataclass(frozen=True)
class JobOutput:
    job_id: int
    output: Output


@dataclass(frozen=True)
class ReplicaStatus:
    """One replica of a model that is served by a Ray cluster."""

    name: str
    node: str
    worker_pid: int | None  # None while it restarts.
    num_passes: int
    num_restarts: int
