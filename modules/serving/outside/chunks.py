"""The chunks that a server streams in OpenAI's API and its dialects. Unknown and null fields are ignored."""

from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, model_validator

from modules.contracts.generation import AlterationCause, Candidate, ConstraintStatus, TokenScore, Usage

UNKNOWN_ID = -1
_LOWEST_LOGPROB = -9999.0


class ServerJson(BaseModel):
    model_config = ConfigDict(val_json_bytes="base64", validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


def at(*path: str | int, default: Any = 0) -> Any:
    """A field whose value is nested at `path` in the JSON."""
    return Field(default, validation_alias=AliasPath(str(path[0]), *path[1:]))


class TokenLogprob(ServerJson):
    id: int = UNKNOWN_ID
    token: str = ""
    data: list[int] = Field(default=[], validation_alias="bytes")
    logprob: float = _LOWEST_LOGPROB
    top_logprobs: list["TokenLogprob"] = []

    def candidate(self) -> Candidate:
        piece = bytes(byte % 256 for byte in self.data) or self.token.encode()
        return Candidate(self.id, piece, min(self.logprob, 0.0) if self.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB)


class Logprobs(ServerJson):
    """A chat's `content`, or a completion's three lists."""

    content: list[TokenLogprob] = []
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []

    def entries(self) -> list[TokenLogprob]:
        tops = [*self.top_logprobs, *[None] * len(self.tokens)]
        return self.content or [
            TokenLogprob(
                token=token,
                logprob=_LOWEST_LOGPROB if logprob is None else logprob,
                top_logprobs=[
                    TokenLogprob(token=alternative, logprob=value) for alternative, value in (top or {}).items()
                ],
            )
            for token, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=False)
        ]


class FunctionPart(ServerJson):
    name: str = ""
    arguments: str | dict[str, Any] = ""


class CallPart(ServerJson):
    index: int | None = None
    id: str = ""
    function: FunctionPart = FunctionPart()


class MessagePart(ServerJson):
    content: str = ""
    reasoning: str = Field(default="", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking"))
    tool_calls: list[CallPart] = []


class ReportedAlteration(ServerJson):
    path: str
    cause: AlterationCause
    tool_call: int | None = None


class ChoicePart(ServerJson):
    delta: MessagePart = Field(default=MessagePart(), validation_alias=AliasChoices("delta", "message"))
    text: str = ""
    reasoning_content: str = ""
    logprobs: Logprobs = Logprobs()
    finish_reason: str = ""
    stop_reason: str | int | None = Field(default=None, validation_alias=AliasChoices("stop_reason", "matched_stop"))
    # Only a Gramarye server sends the fields below.
    status: ConstraintStatus | None = at("constraint", "status", default=None)
    was_steered: bool = at("constraint", "steered", default=False)
    altered_values: list[ReportedAlteration] = []
    token_scores: list[TokenScore] = []


class TokenCounts(ServerJson):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached: int | None = at("prompt_tokens_details", "cached_tokens")
    reasoning: int | None = at("completion_tokens_details", "reasoning_tokens")
    forced: int | None = at("completion_tokens_details", "forced_tokens")
    accepted: int | None = at("completion_tokens_details", "accepted_prediction_tokens")
    rejected: int | None = at("completion_tokens_details", "rejected_prediction_tokens")

    def usage(self) -> Usage:
        counts = (self.prompt_tokens, self.cached, self.completion_tokens, self.reasoning, self.forced)
        return Usage(*(max(0, count or 0) for count in (*counts, self.accepted, self.rejected)))


class StreamChunk(ServerJson):
    choices: list[ChoicePart] = []
    usage: TokenCounts | None = None
    warnings: list[str] = []
    error: Any = None

    @model_validator(mode="before")
    @classmethod
    def _find_error(cls, given: Any) -> Any:
        return {"error": given} if isinstance(given, dict) and given.get("object") == "error" else given

    @property
    def choice(self) -> ChoicePart:
        return self.choices[0] if self.choices else ChoicePart()

    @property
    def has_content(self) -> bool:
        """False for a chunk with no output, such as a keep-alive."""
        choice, delta = self.choice, self.choice.delta
        texts = (choice.text, choice.reasoning_content, choice.finish_reason, delta.content, delta.reasoning)
        return any((*texts, delta.tool_calls, choice.logprobs.content, choice.token_scores))
