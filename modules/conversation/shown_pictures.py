"""Writes a saved chat's pictures into its texts: a mark for each that the model is shown, and a note for the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat

from modules.contracts.pictures import Picture
from modules.conversation.attachments import page_heading
from modules.store.chat_records import Attachment, MessageBody, SavedPicture, ToolCall

_NOT_SHOWN = "[A picture, which you are not shown.]"

_Texts = Iterator[str]  # One for each picture, in order.


@dataclass(frozen=True)
class ShownPictures:
    """The model is shown the last pictures of a chat, or none if it cannot see."""

    pictures: Sequence[Picture] = ()  # In order, with any repeats.
    warning: str = ""  # Tells the user which are not shown, and why.

    def written_into(self, bodies: Sequence[MessageBody]) -> list[MessageBody]:
        """Returns messages of text alone."""
        num_left_out = sum(len(body.pictures) for body in bodies) - len(self.pictures)
        texts = chain(repeat(f"{_NOT_SHOWN}\n", num_left_out), (picture.mark for picture in self.pictures))
        return [_message(body, texts) if body.pictures else body for body in bodies]


def _message(body: MessageBody, texts: _Texts) -> MessageBody:
    steps = tuple(replace(step, calls=tuple(_call(call, texts) for call in step.calls)) for step in body.steps)
    files, before_content = [], ""
    for file in body.attachments:
        if file.is_picture:
            before_content += _next_texts(file.pictures, texts)
        else:
            files.append(_document(file, texts))
    return replace(body, content=before_content + body.content, attachments=tuple(files), steps=steps)


def _call(call: ToolCall, texts: _Texts) -> ToolCall:
    result = "\n".join(filter(None, [call.result, _next_texts(call.pictures, texts)]))
    return replace(call, result=result, pictures=())


def _document(file: Attachment, texts: _Texts) -> Attachment:
    """Each scanned page goes under its heading, or at the end if the text has none."""
    text = file.text
    for picture in file.pictures:
        heading = page_heading(picture.page or 1)
        text = text if heading in text else f"{text}\n\n{heading}".lstrip()
        text = text.replace(heading, f"{heading}\n{next(texts)}", 1)
    return Attachment(file.name, text)


def _next_texts(pictures: Sequence[SavedPicture], texts: _Texts) -> str:
    return "".join(next(texts) for _ in pictures)
