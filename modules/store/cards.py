"""Reads and writes characters: text-generation-webui's files, the Pygmalion form, and Tavern cards V1 to V3."""

import base64
import binascii
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import yaml
from PIL import ExifTags, Image
from pydantic import ValidationError

from modules.store.character import Character, Lorebook, UserPersona
from modules.store.files import UnusableFileError, decode_text, parse_yaml, plain_key, read_bytes, reporting_unusable
from modules.store.pictures import MAX_PICTURE_BYTES, PNG_SIGNATURE, has_text, read_first_text, with_texts

MAX_DOCUMENT_BYTES = 20 * 2**20
_MAX_DEPTH = 40

Document = dict[str, Any]

_CARD_KEYWORDS = ("ccv3", "chara")
GET_ORIGINAL = "Download the original card; chat apps and image editors strip the character from it."
_ARCHIVE = b"PK\3\4"
_PICTURES = (PNG_SIGNATURE, b"\xff\xd8\xff", b"RIFF", b"GIF8")
_BYTE_LIST = re.compile(rb"123(?:,(?:25[0-5]|2[0-4]\d|1?\d?\d))++")  # TavernAI writes "{" and the rest as numbers.
_EMBEDDED_URI = re.compile(r"embedd?ed://|__asset:")  # The format itself spells it with one d.
_STILL_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")

MAX_CARD_BYTES = MAX_PICTURE_BYTES
MAX_NAME_CHARACTERS = 1000
# Each text's key in a Tavern card, then its other spellings.
_TEXT_KEYS = {
    "name": ("name", "bot", "<|bot|>", "char_name"),
    "description": ("description", "context", "char_persona"),
    "personality": ("personality",),
    "scenario": ("scenario", "world_scenario"),
    "greeting": ("first_mes", "greeting", "char_greeting"),
    "example_dialogue": ("mes_example", "example_dialogue"),
    "system_prompt": ("system_prompt",),
    "post_history_instructions": ("post_history_instructions",),
    "creator_notes": ("creator_notes",),
    "nickname": ("nickname",),
    "user_name": ("your_name", "user", "<|user|>"),
}
_YAML_KEYS = {"description": "context", "first_mes": "greeting", "mes_example": "example_dialogue"}
_V1_KEYS = ("name", "description", "personality", "scenario", "first_mes", "mes_example")
_FORM = "A character has a name, a context or description, and a greeting, each a text."
_PERSONA_FORM = "A persona has a name and a user_bio, each a text."


# MERGED card_documents: The JSON or YAML of a card, as plain values. The spelling of keys is kept, so that export loses nothing.  # noqa: E501


class _Loader(yaml.CSafeLoader):
    """YAML reads the names No and 007 as false and 7. Here they stay as they are written."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        is_typed = isinstance(node, yaml.ScalarNode) and not isinstance(value, str | None)
        is_exponent = isinstance(value, float) and "e" in node.value
        return node.value if is_typed and not is_exponent and str(value).lower() != node.value.lower() else value


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True  # The reader refuses them.


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    has_odd_breaks = any(character in text for character in "\x85\u2028\u2029")  # Only escapes keep these.
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if has_odd_breaks else "|" * ("\n" in text))


_Dumper.add_representer(str, _represent_text)


def parse_document(file_name: str, data: bytes, form: str) -> Document:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise UnusableFileError(f"its text is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. Shorten it.")
    text = decode_text(data)
    if not text.strip():
        raise UnusableFileError(f"it is empty. {form}")
    ending = file_name.lower().rpartition(".")[2]
    is_json = ending == "json" or (ending not in ("yaml", "yml") and text.lstrip().startswith("{"))
    document = _parse_json(text, form) if is_json else parse_yaml(text, form, _MAX_DEPTH, _Loader)
    if not isinstance(document, dict):
        raise UnusableFileError(f"it holds no named values. {form}")
    return dict(_plain(document, form))


def write_yaml(document: Mapping[str, Any]) -> bytes:
    return yaml.dump(document, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=120).encode(errors="replace")


def write_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, ensure_ascii=False, indent=2).encode(errors="replace")


def _parse_json(text: str, form: str) -> object:
    try:
        return json.loads(text, strict=False)  # People put real line breaks in strings.
    except (ValueError, RecursionError) as error:
        raise UnusableFileError(f"it is not valid JSON ({error}). {form}") from error


def _plain(value: object, form: str, depth: int = 1) -> Any:
    """Only what both formats can write again, and no half of an emoji, which cannot be encoded."""
    if isinstance(value, dict | list) and depth > _MAX_DEPTH:
        raise UnusableFileError(f"it is nested more than {_MAX_DEPTH} levels deep. {form}")
    if isinstance(value, dict):
        return {_plain(str(key), form): _plain(item, form, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, form, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, int | float | None):
        return value
    text = str(value).replace("\r\n", "\n").replace("\0", "")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


# MERGED card_containers: The pictures and archives that carry a card: a PNG's text chunk, the EXIF comment of a WebP or JPEG, and CHARX.  # noqa: E501


def is_container(data: bytes) -> bool:
    return data.startswith((_ARCHIVE, *_PICTURES))


def embedded_card(data: bytes) -> bytes:
    """Its JSON."""
    if _is_archive(data):
        return _member(data, "card.json", MAX_DOCUMENT_BYTES)
    is_png = data.startswith(PNG_SIGNATURE)
    text = read_first_text(data, _CARD_KEYWORDS, 2 * MAX_DOCUMENT_BYTES) if is_png else _card_in_exif(data)
    if text is None:
        raise UnusableFileError(f"it is a picture with no character in it. {GET_ORIGINAL}")
    if _BYTE_LIST.fullmatch(text):
        return bytes(map(int, text.split(b",")))
    try:
        return text if text.lstrip().startswith(b"{") else base64.b64decode(text + b"==", altchars=b"-_")
    except binascii.Error as error:
        raise UnusableFileError(f"the character in it is damaged. {GET_ORIGINAL}") from error


def embedded_picture(data: bytes) -> bytes | None:
    """The character's picture, if the file is one or holds one."""
    if not data.startswith(_ARCHIVE):
        return data if is_container(data) else None
    card = parse_document("card.json", embedded_card(data), GET_ORIGINAL).get("data")
    assets = card.get("assets") if isinstance(card, dict) else None
    icons = [a for a in assets if isinstance(a, dict) and a.get("type") == "icon"] if isinstance(assets, list) else []
    for icon in sorted(icons, key=lambda icon: icon.get("name") != "main"):
        uri = str(icon.get("uri"))
        if (scheme := _EMBEDDED_URI.match(uri)) and uri.lower().endswith(_STILL_PICTURES):
            return _member(data, uri[scheme.end() :], MAX_PICTURE_BYTES)
    return None


def holds_card(path: Path) -> bool:
    """False for a plain picture. A damaged file counts, so that it is listed and reading it says what is wrong."""
    try:
        with path.open("rb") as file:
            if file.read(len(PNG_SIGNATURE)) == PNG_SIGNATURE:
                return has_text(file, _CARD_KEYWORDS)
        data = read_bytes(path, MAX_PICTURE_BYTES)
        return _is_archive(data) or _card_in_exif(data) is not None
    except (OSError, UnusableFileError):
        return True


def _is_archive(data: bytes) -> bool:
    """RisuAI also puts a CHARX behind a JPEG."""
    return data.startswith(_ARCHIVE) or (data.startswith(b"\xff\xd8") and zipfile.is_zipfile(io.BytesIO(data)))


def _member(data: bytes, name: str, max_bytes: int) -> bytes:
    """It may be in a folder, if the archive was unpacked and packed again."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            found = [member for member in archive.infolist() if f"/{member.filename}".endswith(f"/{name}")]
            if not found:
                raise UnusableFileError(f"it is an archive without {name[:100]}, so it is no whole CHARX. Unpack it.")
            member = min(found, key=lambda each: len(PurePosixPath(each.filename).parts))
            if member.file_size > max_bytes:  # zipfile never unpacks more than a member declares.
                limit = f"the limit of {max_bytes >> 20} MiB"
                raise UnusableFileError(f"its {name[:100]} unpacks to more than {limit}. Use another card.")
            return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise UnusableFileError("it is a damaged CHARX archive, or has a password. Download it again.") from error


def _card_in_exif(data: bytes) -> bytes | None:
    try:
        with Image.open(io.BytesIO(data), formats=("WEBP", "JPEG", "GIF")) as image:
            exif = image.getexif()
            tag = ExifTags.Base.UserComment
            comment = exif.get_ifd(ExifTags.IFD.Exif).get(tag, exif.get(tag))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnusableFileError("it is a damaged picture. Download it again.") from error
    if isinstance(comment, str):
        comment = comment.encode("latin-1", "replace")  # As Pillow decoded it.
    if not isinstance(comment, bytes):
        return None
    if comment.startswith(b"UNICODE\0"):  # Writers disagree on the byte order, but a card starts with ASCII.
        comment = comment[8:].decode("utf-16-be" if comment[8:9] == b"\0" else "utf-16-le", "replace").encode()
    text = comment.removeprefix(b"ASCII").strip(b"\0 \r\n")
    # Cameras and image generators write comments too. "ey" and "ew" are the start of JSON in base64.
    is_card = text.startswith((b"ey", b"ew", b"123,")) or (text.startswith(b"{") and b'name"' in text)
    return text if is_card else None


# MERGED cards: Reads and writes characters: text-generation-webui's files, the Pygmalion form, and Tavern cards V1 to V3.  # noqa: E501


def read_card(file_name: str, data: bytes) -> Character:
    """A character with no name gets that of its file."""
    with reporting_unusable(file_name):
        values = _unwrapped(_read_document(file_name, data))
        texts = {field: _take_text(values, keys) for field, keys in _TEXT_KEYS.items()}
        if "entries" in values and not texts["greeting"]:
            raise UnusableFileError("it is a lorebook without a character. Import the card that it belongs to.")
        if not (texts["name"] or texts["description"] or texts["greeting"]):
            raise UnusableFileError(f"it describes no character. {_FORM}")
        texts["name"] = _checked_name(texts["name"], file_name)
        alternates = _take(values, ("alternate_greetings",)) or []
        alternates = alternates if isinstance(alternates, list) else [alternates]
        return Character(
            **texts,
            alternate_greetings=tuple(_as_text("alternate greeting", text) for text in alternates if text),
            lorebook=_as_lorebook(_take(values, ("character_book", "lorebook"))),
            extra={key: value for key, value in values.items() if _required_values().get(key, ...) != value},
        )


def read_persona(file_name: str, data: bytes) -> UserPersona:
    with reporting_unusable(file_name):
        if is_container(data):
            raise UnusableFileError("it is only a picture. Create a persona, and give it this picture.")
        values = parse_document(file_name, data, _PERSONA_FORM)
        name, bio = _take_text(values, ("name",)), _take_text(values, ("user_bio", "bio", "description"))
        if not (name or bio):
            raise UnusableFileError(f"it describes no persona. {_PERSONA_FORM}")
        return UserPersona(_checked_name(name, file_name), bio)


def write_yaml_card(character: Character) -> bytes:
    """text-generation-webui reads its name, context and greeting."""
    values = {_YAML_KEYS.get(key, key): value for key, value in _own_values(character).items()}
    always = ("context", "greeting")
    return write_yaml({key: value for key, value in values.items() if value or key in always} | dict(character.extra))


def write_json_card(character: Character) -> bytes:
    return write_json(_tavern_card(character, version=3))


def write_png_card(character: Character, picture: bytes) -> bytes:
    older = _tavern_card(character, version=2)
    older |= {key: older["data"][key] for key in _V1_KEYS}
    cards = {"chara": write_json(older), "ccv3": write_json_card(character)}
    return with_texts(picture, {keyword: base64.b64encode(card) for keyword, card in cards.items()})


def _read_document(file_name: str, data: bytes) -> Document:
    if len(data) > MAX_CARD_BYTES:
        raise UnusableFileError(f"it is larger than the limit of {MAX_CARD_BYTES >> 20} MiB. Scale its picture down.")
    if is_container(data):
        return parse_document("card.json", embedded_card(data), GET_ORIGINAL)
    return parse_document(file_name, data, _FORM)


def _unwrapped(document: Document) -> Document:
    """From V2 on the fields are under `data`, and those beside it are copies or an editor's notes."""
    inner = next((key for key in document if plain_key(key) == "data" and isinstance(document[key], dict)), None)
    outer = {key: value for key, value in document.items() if plain_key(key) not in ("spec", "spec_version")}
    if inner is None:
        return outer
    values = outer.pop(inner)
    return dict(values) | {key: value for key, value in outer.items() if key not in values}


def _take(values: Document, keys: Sequence[str]) -> Any:
    """Removes every spelling and gives the first that is filled. One that differs stays, under a harmless key."""
    spellings = sorted((key for key in values if plain_key(key) in keys), key=lambda key: keys.index(plain_key(key)))
    filled = {key: value for key in spellings if (value := values.pop(key)) not in (None, "")}
    first = next(iter(filled.values()), None)
    values.update({f"unused_{key}": value for key, value in filled.items() if value != first})
    return first


def _take_text(values: Document, keys: Sequence[str]) -> str:
    spelling = next((key for key in values if plain_key(key) in keys), keys[0])
    return _as_text(spelling, _take(values, keys))


def _as_text(what: str, value: object) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if isinstance(value, bool | dict | list):
        raise UnusableFileError(f"its {what} is not a text. Put it in quotes.")
    return "" if value is None else str(value)


def _checked_name(name: str, file_name: str) -> str:
    if len(name) > MAX_NAME_CHARACTERS:
        raise UnusableFileError(f"its name is longer than the limit of {MAX_NAME_CHARACTERS:,} letters. Shorten it.")
    return " ".join(name.split()) or PurePath(file_name).stem


def _as_lorebook(given: object) -> Lorebook | None:
    try:
        return Lorebook.model_validate({"entries": given} if isinstance(given, list) else given) if given else None
    except ValidationError as error:
        problem = error.errors()[0]
        place = ", ".join(f"number {part + 1}" if isinstance(part, int) else part for part in problem["loc"][:3])
        cause = f"its lorebook is wrong at {place or 'the top'} ({problem['msg']})"
        raise UnusableFileError(f"{cause}. Correct or remove that part.") from error


def _own_values(character: Character) -> Document:
    values: Document = {keys[0]: getattr(character, field) for field, keys in _TEXT_KEYS.items()}
    values["alternate_greetings"] = list(character.alternate_greetings)
    if book := character.lorebook:
        values["character_book"] = _without_unset(book.model_dump(mode="json"), ("scan_depth", "token_budget"))
        entries = values["character_book"]["entries"]
        entries[:] = [_without_unset(entry, ("priority",)) for entry in entries]
    return _without_unset(values, ("nickname", "your_name"))


def _without_unset(values: Document, optional: Sequence[str]) -> Document:
    return {key: value for key, value in values.items() if key not in optional or value not in (None, "")}


def _required_values() -> Document:
    """What a Tavern card must have even when it is empty."""
    return {"tags": [], "creator": "", "character_version": "", "extensions": {}, "group_only_greetings": []}


def _tavern_card(character: Character, version: int) -> Document:
    data = _own_values(character) | _required_values() | dict(character.extra)
    return {"spec": f"chara_card_v{version}", "spec_version": f"{version}.0", "data": data}
