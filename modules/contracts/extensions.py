"""What an extension's typed hooks take and give. docs/hooks.md lists the hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modules.contracts.generation import Engine, TokenScore
from modules.contracts.users import Permission
from modules.contracts.vocabulary import Vocabulary

HOOK_API = 1  # A script may set its own HOOK_API to the version that it needs.
WORKER_HOOKS = ("tokenizer_modifier", "logits_processor_modifier", "logits_hook", "sampler")

State = dict[str, Any]  # One request's values, under text-generation-webui's names.
# Takes a float32 tensor with one score for each token, and the token ids so far. Returns the new scores.
RowHook = Callable[[Any, Sequence[int]], Any]


@dataclass(frozen=True)
class Setting:
    """How the Extensions tab shows one of `params`. A script lists them by key in `SETTINGS`."""

    label: str
    help: str = ""
    choices: tuple[str, ...] = ()
    limits: tuple[float, float] | None = None
    is_multiline: bool = False
    is_secret: bool = False  # It is never sent back to the page.


@dataclass(frozen=True)
class Context:
    """For the hooks that run in the server. In `lifespan`, the user is the owner and the state is empty."""

    data_dir: Path  # For the extension's own files. It may not exist yet.
    user_data_dir: Path  # The server's data folder.
    user: str
    state: State
    engine: Callable[[], Awaitable[Engine]]
    # Also gives the model's name, since vectors from different models cannot be compared.
    embedder: Callable[[], Awaitable[tuple[str, Engine]]]
    warn: Callable[[str], None]  # Shown with the reply, or else in the Extensions tab.
    resource: Any = None  # What its `lifespan` yielded.
    models_dir: Path = Path()  # The server's models folder, which --model-dir may have moved.


@dataclass(frozen=True)
class DecodeContext:
    """For the hooks that run in the model's worker."""

    state: State
    prompt: tuple[int, ...]
    vocabulary: Vocabulary
    tokenize: Callable[[str], list[int]]
    notes: dict[str, Any] = field(default_factory=dict)  # Plain data put here reaches `display_reply`.


@dataclass(frozen=True)
class ChatFile:
    name: str
    text: str


@dataclass(frozen=True)
class ChatMessage:
    role: str
    content: str
    files: tuple[ChatFile, ...] = ()
    original: object = None  # The Chat tab's own record, which `dataclasses.replace` keeps.


@dataclass(frozen=True)
class FinishedReply:
    text: str
    scores: Sequence[TokenScore]  # Empty unless `token_scoring` asked for them.
    notes: Mapping[str, Any]


@dataclass(frozen=True)
class Route:
    """`handler(request)` or `handler(request, identity)` returns a Starlette response, or data to send as JSON.

    A handler with a parameter named `context` also gets the extension's Context.
    """

    path: str  # Below /extensions/NAME, such as "/words/{word}".
    handler: Callable[..., Any]
    methods: tuple[str, ...] = ("GET",)
    permission: Permission = Permission.OWNER
