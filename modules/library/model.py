"""The library's functions, and the model that `load` and `connect` return."""

# ruff: noqa: PLC0415  # pandas is imported only for a table.

import os
import re
import weakref
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias, TypeVar, Unpack, overload

from ..contracts.errors import ErrorCode, GramaryeError
from .process import ServiceProcess, warn
from .requests import Constraints, FilePath, Messages, ReplyOptions, Tools, constraint_fields, read_reply, reply_request
from .results import CheckResult, Reply, TextStream, TextVerdict, TrainedAdapter
from .schemas import SchemaReader
from .values import invalid

if TYPE_CHECKING:
    from pandas import DataFrame

Rows: TypeAlias = "DataFrame | Iterable[Any] | FilePath"
_Value = TypeVar("_Value")


def load(model: FilePath, *, quiet: bool = False, **settings: Any) -> "Model":
    """Loads a folder, a GGUF file, a name in the models folder or a Hugging Face id, which is downloaded if need be.

    `settings` are the loading flags, as in `ctx_size=4096` or `lora="orders"`. `quiet` hides progress bars and notes.
    """
    return Model(model, settings, quiet)


def connect(url: str = "http://127.0.0.1:7860", *, api_key: str = "", model: str = "", quiet: bool = False) -> "Model":
    """Uses the model of a running server, and loads nothing. `model` chooses among several."""
    if not (isinstance(url, str) and re.fullmatch(r"(?i)https?://[^\s?#]+", url.strip())):
        raise invalid("Give the server's address, as in http://127.0.0.1:7860.", "url")
    settings = {name: value for name, value in {"api_key": api_key, "served_model": model}.items() if value}
    try:
        return Model(url.strip().rstrip("/").removesuffix("/v1") + "/v1", settings, quiet)
    except GramaryeError as error:
        if error.param != "served_model":
            raise
        raise GramaryeError(error.code, error.message.replace("served_model", "model"), "model") from None


def check(texts: str | Iterable[str] = (), *, schema: Any = None, **constraint: Unpack[Constraints]) -> CheckResult:
    """Reports a constraint's errors, and tests texts against it. It needs no model."""
    with closing(ServiceProcess()) as service:
        return _check(service, texts, schema, {**constraint})


def train(
    model: FilePath, data: Rows, *, out: FilePath, schema: Any = None, quiet: bool = False, **settings: Any
) -> TrainedAdapter:
    """Like `Model.train`, but keeps no second copy of the model in memory during the training."""
    with closing(ServiceProcess(quiet)) as service:
        return _train(service, data, out, schema, {**settings, "model": model})


class Model:
    """A model that any thread may call. It is unloaded when it is closed or dropped, or when the program ends."""

    def __init__(self, model: FilePath, settings: Mapping[str, Any], quiet: bool) -> None:
        self._service = service = ServiceProcess(quiet)
        weakref.finalize(self, service.close)
        try:
            loaded = service.call("load", {"model": model, "settings": settings})
        except BaseException:
            service.close()
            raise
        self.name: str = loaded["name"]
        self.context_length: int = loaded["context_length"]

    @overload
    def generate(
        self, prompt: Messages, *, tools: Tools, schema: Any = None, **options: Unpack[ReplyOptions]
    ) -> Reply: ...
    @overload
    def generate(self, prompt: Messages, *, schema: None = None, **options: Unpack[ReplyOptions]) -> str: ...
    @overload
    def generate(self, prompt: Messages, *, schema: type[_Value], **options: Unpack[ReplyOptions]) -> _Value: ...
    @overload
    def generate(self, prompt: Messages, *, schema: Any, **options: Unpack[ReplyOptions]) -> Any: ...

    def generate(
        self, prompt: Messages, *, schema: Any = None, tools: Tools | None = None, **options: Unpack[ReplyOptions]
    ) -> Any:
        """Answers a text or a list of messages.

        Returns the text, or an instance of `schema` if that is given, or a `Reply` if `tools` are given. Raises
        `IncompleteReplyError` if the reply is cut off, unless it is free text that ends at your own `max_tokens`.
        """
        with self.stream(prompt, schema=schema, tools=tools, **options) as stream:
            return stream.reply.value if tools is None else stream.reply

    def stream(
        self, prompt: Messages, *, schema: Any = None, tools: Tools | None = None, **options: Unpack[ReplyOptions]
    ) -> TextStream:
        """Like `generate`, but yields the text in pieces. The stream's `reply` is the complete reply."""
        reader = _reader(schema)
        messages = self._service.stream("generate", reply_request(prompt, reader, tools, options))
        return TextStream(messages, partial(self._read_reply, reader))

    def extract(
        self,
        rows: Rows,
        *,
        schema: Any = None,
        examples: "Rows | None" = None,
        prompt: str = "",
        system: str = "",
        quote: bool = False,
        max_tokens: int = 1024,
        preset: str = "Greedy",
        out: FilePath | None = None,
        restart: bool = False,
        **constraint: Unpack[Constraints],
    ) -> "DataFrame":
        """Returns the rows with a column for each field, `error`, `doubtful` and the confidences.

        With `out`, each record is saved as it is finished, and repeating the call resumes the job.
        """
        from .frames import as_frame, example_fields, result_frame, table_fields

        reader, frame = _reader(schema), as_frame(rows, "rows")
        known = None if examples is None else example_fields(examples, "examples")
        arguments = {
            "rows": table_fields(rows, frame, "rows"),
            "examples": None if known and known.get("rows") == [] else known,
            "constraint": _only_constraint({**constraint}, reader),
            "out": None if out is None else _path(out),
        }
        options = {"prompt": prompt, "system": system, "quote": quote, "max_tokens": max_tokens, "preset": preset}
        result = self._service.call("extract", arguments | options | {"restart": restart})
        table = result_frame(frame, result, reader)
        if errors := list(filter(None, result["columns"][result["error_column"]])):
            warn(f"{len(errors):,} of {len(table):,} rows failed; see {result['error_column']!r}. First: {errors[0]}")
        return table

    def train(self, data: Rows, *, out: FilePath, schema: Any = None, **settings: Any) -> TrainedAdapter:
        """Trains a LoRA adapter for this model, which itself stays as it is.

        `data` holds extraction examples if there is a constraint, and otherwise chats or texts. `settings` are flags
        of the `train` command, as in `epochs=3` or `prompt="{body}"`.
        """
        return _train(self._service, data, out, schema, settings)

    def check(
        self, texts: str | Iterable[str] = (), *, schema: Any = None, **constraint: Unpack[Constraints]
    ) -> CheckResult:
        """Like `gramarye.check`, but starts no new process, and uses this model's vocabulary for token terminals."""
        return _check(self._service, texts, schema, {**constraint})

    def close(self) -> None:
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        message = "A model cannot be pickled or copied. Use threads, or call load or connect in each process."
        raise GramaryeError(ErrorCode.UNSUPPORTED, message)

    def __repr__(self) -> str:
        return f"<gramarye.Model {self.name!r}{', closed' * self._service.is_closed}>"

    def _read_reply(self, reader: SchemaReader | None, result: Mapping[str, Any]) -> Reply:
        """This is a method so that a stream holds a reference to its model, which keeps the model loaded."""
        return read_reply(reader, result)


def _reader(schema: Any) -> SchemaReader | None:
    return None if schema is None else SchemaReader(schema)


def _path(path: FilePath) -> Path:
    return Path(os.path.expanduser(path))


def _only_constraint(given: dict[str, Any], reader: SchemaReader | None) -> dict[str, Any]:
    fields = constraint_fields(given, reader)
    if given:
        raise invalid(f"{next(iter(given))} is not an argument of this call. See docs/python.md.", next(iter(given)))
    return fields


def _check(service: ServiceProcess, texts: str | Iterable[str], schema: Any, given: dict[str, Any]) -> CheckResult:
    listed = [texts] if isinstance(texts, str) else list(texts)
    report = service.call("check", _only_constraint(given, _reader(schema)) | {"texts": listed})
    verdicts = [TextVerdict(text, **verdict) for text, verdict in zip(listed, report["results"], strict=False)]
    return CheckResult(report["error"], report["warning"], verdicts)


def _train(service: ServiceProcess, data: Rows, out: FilePath, schema: Any, settings: dict[str, Any]) -> TrainedAdapter:
    from .frames import example_fields

    constraint = constraint_fields(settings, _reader(schema))
    arguments = {"data": example_fields(data, "data"), "out": _path(out), "constraint": constraint}
    trained = service.call("train", settings | arguments)
    return TrainedAdapter(_path(out).absolute(), **trained["adapter"])
