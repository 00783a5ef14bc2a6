"""The pictures in a user's chats: checks new ones, picks those that the model sees, and inserts their placeholders."""

import asyncio
import base64
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.contracts.generation import ModelInfo
from modules.contracts.pictures import Picture
from modules.conversation.attachments import page_heading
from modules.conversation.pictures import MAX_PICTURES
from modules.isolation.sandbox import Sandbox, SandboxError
from modules.serving.generator import Generator
from modules.store.chat_export import ChatDocument
from modules.store.chat_pictures import PreparedPicture
from modules.store.chat_records import Attachment, MessageBody, SavedPicture, ToolCall
from modules.store.chats import ChatStore
from modules.store.pictures import thumbnail_of
from modules.webui.chat.model import ChatModel

MAX_MESSAGE_PICTURES = 20  # Also for the result of one tool call.
_MAX_IMPORTED_PICTURES = 1000
# The limit is on the stored size, which can be far more than the size in the uploaded file.
_MAX_IMPORTED_BYTES = 256 * 2**20
_NOT_SHOWN = "[A picture, which you are not shown.]"

_Texts = Iterator[str]  # The text that stands for each picture in the prompt, in order.


@dataclass(frozen=True)
class ShownPictures:
    """The model is shown the last pictures of a chat, or none if it cannot see."""

    pictures: Sequence[Picture] = ()  # In order, with any repeats.
    warning: str = ""  # Tells the user which are not shown, and why.

    def written_into(self, bodies: Sequence[MessageBody]) -> list[MessageBody]:
        """Returns the messages with each picture replaced by its placeholder, or by a note if it is not shown."""
        num_left_out = sum(len(body.pictures) for body in bodies) - len(self.pictures)
        texts = chain(repeat(f"{_NOT_SHOWN}\n", num_left_out), (picture.mark for picture in self.pictures))
        return [_marked_message(body, texts) if body.pictures else body for body in bodies]


def _marked_message(body: MessageBody, texts: _Texts) -> MessageBody:
    steps = tuple(replace(step, calls=tuple(_marked_call(call, texts) for call in step.calls)) for step in body.steps)
    files, before_content = [], ""
    for file in body.attachments:
        if file.is_picture:
            before_content += _next_texts(file.pictures, texts)
        else:
            files.append(_marked_document(file, texts))
    return replace(body, content=before_content + body.content, attachments=tuple(files), steps=steps)


def _marked_call(call: ToolCall, texts: _Texts) -> ToolCall:
    result = "\n".join(filter(None, [call.result, _next_texts(call.pictures, texts)]))
    return replace(call, result=result, pictures=())


def _marked_document(file: Attachment, texts: _Texts) -> Attachment:
    """Puts each scanned page's placeholder under its page heading. A missing heading is added at the end."""
    text = file.text
    for picture in file.pictures:
        heading = page_heading(picture.page or 1)
        text = text if heading in text else f"{text}\n\n{heading}".lstrip()
        text = text.replace(heading, f"{heading}\n{next(texts)}", 1)
    return Attachment(file.name, text)


def _next_texts(pictures: Sequence[SavedPicture], texts: _Texts) -> str:
    return "".join(next(texts) for _ in pictures)


@dataclass(frozen=True)
class ChatPictures:
    store: ChatStore
    generator: Generator
    model: ChatModel
    sandbox: Sandbox

    @property
    def lacks_vision(self) -> bool:
        """Whether the model is known to have no vision. False while it is not loaded."""
        return self._model_without_vision() is not None

    def check_model_sees(self, message: MessageBody) -> None:
        """Raises if an attachment has only pictures and the model has no vision. One that also has text passes."""
        if any(file.pictures and not file.text for file in message.attachments) and (
            info := self._model_without_vision()
        ):
            info.require_vision()

    async def read(self, data: bytes, name: str) -> PreparedPicture:
        """Prepares a picture for storing. One that is stored already is reused, since encoding again loses quality."""
        stored = await asyncio.to_thread(lambda: self.store.pictures.find(hashlib.sha256(data).hexdigest()))
        return stored or await self._prepared(await self.generator.read_picture(data, name, self.store.user), name)

    async def read_pages(self, pdf: bytes, numbers: Sequence[int], name: str) -> dict[int, PreparedPicture]:
        pages = await self.generator.pictures.read_pdf_pages(pdf, numbers, name, self.store.user)
        return {number: await self._prepared(picture, name) for number, picture in pages.items()}

    async def read_imported(self, document: ChatDocument) -> dict[str, PreparedPicture]:
        """Checks an uploaded chat's pictures like attachments. The result is keyed by the digests in the upload."""
        limits = f"{_MAX_IMPORTED_PICTURES:,} pictures of {_MAX_IMPORTED_BYTES >> 20} MiB in all"
        message = f"An uploaded chat may have {limits}, and {MAX_MESSAGE_PICTURES} from one file. Split the chat."
        too_large = GramaryeError(ErrorCode.TOO_LARGE, message)
        used, files = document.used_pictures(), (file for node in document.messages for file in node.body.attachments)
        if len(used) > _MAX_IMPORTED_PICTURES or any(len(file.pictures) > MAX_MESSAGE_PICTURES for file in files):
            raise too_large
        checked, num_bytes = {}, 0
        for digest, picture in used.items():
            name = f"The chat's picture {picture.title}"
            try:
                data = await asyncio.to_thread(base64.b64decode, document.pictures[digest])
            except ValueError as error:
                message = f"{name[:250]} is not valid Base64. Export the chat again."
                raise GramaryeError(ErrorCode.INVALID_PARAMETER, message) from error
            checked[digest] = await self.read(data, name)
            if (num_bytes := num_bytes + len(checked[digest].picture.data)) > _MAX_IMPORTED_BYTES:
                raise too_large
        return checked

    async def keep(self, chat_id: str, message_id: int, data: bytes, name: str) -> SavedPicture:
        """Stores a tool's picture for a reply that is still being written, so that the browser finds it at once."""
        prepared = await self.read(data, name)
        saved = prepared.saved_as(name)

        def store() -> None:
            with self.store.open(chat_id) as tree:
                tree.pictures.put([prepared])
                tree.pictures.add_uses(chat_id, message_id, [saved])

        await asyncio.to_thread(store)
        return saved

    async def shown_of(self, bodies: Sequence[MessageBody]) -> ShownPictures:
        """Picks the pictures to show to the model. If there are any, this waits for a model that is loading."""
        if not (saved := [picture for body in bodies for picture in body.pictures]):
            return ShownPictures()
        if not (await (await self.model.engine()).describe()).sees:
            which = "the one" if len(saved) == 1 else f"the {len(saved):,}"
            return ShownPictures((), f"This model cannot see pictures, so it was not shown {which} in this chat.")
        digests = [picture.digest for picture in saved[-MAX_PICTURES:]]
        stored = map(self.store.pictures.read, set(digests))
        # Reading and hashing the pictures both happen in the thread.
        pictures = await asyncio.to_thread(lambda: {picture.digest: picture for picture in stored})
        warning = f"The model was shown only the last {MAX_PICTURES} of the {len(saved):,} pictures in this chat."
        return ShownPictures([pictures[digest] for digest in digests], warning * (len(saved) > MAX_PICTURES))

    def _model_without_vision(self) -> ModelInfo | None:
        status = self.model.status()
        return status.info if status.purpose == "generation" and status.info and not status.info.sees else None

    async def _prepared(self, picture: Picture, name: str) -> PreparedPicture:
        try:
            return PreparedPicture(picture, await self.sandbox.run(thumbnail_of, picture.data, user=self.store.user))
        except SandboxError as error:
            raise GramaryeError(ErrorCode.TOO_LARGE, f"Making a thumbnail of {name} {error}. Scale it down.") from error
