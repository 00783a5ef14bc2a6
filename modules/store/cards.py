"""Reads and writes character cards: text-generation-webui's YAML, Pygmalion's JSON, and Tavern cards V1 to V3.

A Tavern card may also be embedded in a PNG's text chunk, in the EXIF comment of a WebP or JPEG, or in a CHARX archive.
"""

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
from modules.store.files import (
    UnusableFileError,
    decode_text,
    normalize_key,
    parse_yaml,
    read_bytes,
    reporting_unusable,
)
from modules.store.pictures import MAX_PICTURE_BYTES, PNG_SIGNATURE, has_text, read_first_text, with_texts

MAX_CARD_BYTES = MAX_PICTURE_BYTES
MAX_DOCUMENT_BYTES = 20 * 2**20
MAX_NAME_CHARACTERS = 1000
_MAX_DEPTH = 40

# For each text field of a Character: its key in a Tavern card, then the keys that other formats use.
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

_CARD_KEYWORDS = ("ccv3", "chara")
_ZIP_SIGNATURE = b"PK\3\4"
_PICTURE_SIGNATURES = (PNG_SIGNATURE, b"\xff\xd8\xff", b"RIFF", b"GIF8")
_BYTE_LIST = re.compile(rb"123(?>,(?:25[0-5]|2[0-4]\d|1?\d?\d))++")  # TavernAI writes JSON as a list of byte values.
_EMBEDDED_URI = re.compile(r"embedd?ed://|__asset:")  # The CHARX specification spells it "embeded".
_ICON_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")

_CHARACTER_HINT = "A character has a name, a context or description, and a greeting, each a text."
_PERSONA_HINT = "A persona has a name and a user_bio, each a text."
_GET_ORIGINAL = "Download the original card; chat apps and image editors strip the character from it."

Document = dict[str, Any]


def read_card(file_name: str, data: bytes) -> Character:
    """A character without a name is named after its file."""
    with reporting_unusable(file_name):
        values = _unwrapped(_read_document(file_name, data))
        texts = {field: _pop_text(values, keys) for field, keys in _TEXT_KEYS.items()}
        if "entries" in values and not texts["greeting"]:
            raise UnusableFileError("it is a lorebook without a character. Import the card that it belongs to.")
        if not (texts["name"] or texts["description"] or texts["greeting"]):
            raise UnusableFileError(f"it describes no character. {_CHARACTER_HINT}")
        texts["name"] = _checked_name(texts["name"], file_name)
        alternates = _pop_field(values, ("alternate_greetings",)) or []
        alternates = alternates if isinstance(alternates, list) else [alternates]
        return Character(
            **texts,
            alternate_greetings=tuple(_as_text("alternate greeting", text) for text in alternates if text),
            lorebook=_as_lorebook(_pop_field(values, ("character_book", "lorebook"))),
            extra={key: value for key, value in values.items() if _required_fields().get(key, ...) != value},
        )


def read_persona(file_name: str, data: bytes) -> UserPersona:
    with reporting_unusable(file_name):
        if is_container(data):
            raise UnusableFileError("it is only a picture. Create a persona, and give it this picture.")
        values = parse_document(file_name, data, _PERSONA_HINT)
        name, bio = _pop_text(values, ("name",)), _pop_text(values, ("user_bio", "bio", "description"))
        if not (name or bio):
            raise UnusableFileError(f"it describes no persona. {_PERSONA_HINT}")
        return UserPersona(_checked_name(name, file_name), bio)


def write_yaml_card(character: Character) -> bytes:
    """Uses the keys that text-generation-webui reads for the name, the context and the greeting."""
    values = {_YAML_KEYS.get(key, key): value for key, value in _card_fields(character).items()}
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
        return parse_document("card.json", _embedded_card(data), _GET_ORIGINAL)
    return parse_document(file_name, data, _CHARACTER_HINT)


def _unwrapped(document: Document) -> Document:
    """From V2 on, the fields are under `data`. Keys beside it are copies or an editor's notes, and rank lower."""
    inner = next((key for key in document if normalize_key(key) == "data" and isinstance(document[key], dict)), None)
    outer = {key: value for key, value in document.items() if normalize_key(key) not in ("spec", "spec_version")}
    if inner is None:
        return outer
    values = outer.pop(inner)
    return dict(values) | {key: value for key, value in outer.items() if key not in values}


def _pop_field(values: Document, keys: Sequence[str]) -> Any:
    """Removes every spelling of a field, and returns the first non-empty value.

    A conflicting value stays under an `unused_` key, so that an export does not lose it.
    """
    spellings = sorted(
        (key for key in values if normalize_key(key) in keys), key=lambda key: keys.index(normalize_key(key))
    )
    filled = {key: value for key in spellings if (value := values.pop(key)) not in (None, "")}
    first = next(iter(filled.values()), None)
    values.update({f"unused_{key}": value for key, value in filled.items() if value != first})
    return first


def _pop_text(values: Document, keys: Sequence[str]) -> str:
    spelling = next((key for key in values if normalize_key(key) in keys), keys[0])
    return _as_text(spelling, _pop_field(values, keys))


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


def _card_fields(character: Character) -> Document:
    values: Document = {keys[0]: getattr(character, field) for field, keys in _TEXT_KEYS.items()}
    values["alternate_greetings"] = list(character.alternate_greetings)
    if book := character.lorebook:
        values["character_book"] = _without_unset(book.model_dump(mode="json"), ("scan_depth", "token_budget"))
        entries = values["character_book"]["entries"]
        entries[:] = [_without_unset(entry, ("priority",)) for entry in entries]
    return _without_unset(values, ("nickname", "your_name"))


def _without_unset(values: Document, optional: Sequence[str]) -> Document:
    return {key: value for key, value in values.items() if key not in optional or value not in (None, "")}


def _required_fields() -> Document:
    """Returns the fields that a Tavern card must have even when they are empty."""
    return {"tags": [], "creator": "", "character_version": "", "extensions": {}, "group_only_greetings": []}


def _tavern_card(character: Character, version: int) -> Document:
    data = _card_fields(character) | _required_fields() | dict(character.extra)
    return {"spec": f"chara_card_v{version}", "spec_version": f"{version}.0", "data": data}


def is_container(data: bytes) -> bool:
    """Whether the file is a picture or an archive, either of which may have a card embedded in it."""
    return data.startswith((_ZIP_SIGNATURE, *_PICTURE_SIGNATURES))


def holds_card(path: Path) -> bool:
    """False for a plain picture. True for a damaged file, so that it is listed and opening it shows the error."""
    try:
        with path.open("rb") as file:
            if file.read(len(PNG_SIGNATURE)) == PNG_SIGNATURE:
                return has_text(file, _CARD_KEYWORDS)
        data = read_bytes(path, MAX_PICTURE_BYTES)
        return _is_archive(data) or _card_in_exif(data) is not None
    except (OSError, UnusableFileError):
        return True


def embedded_picture(data: bytes) -> bytes | None:
    """Returns the character's picture, if the file is one or contains one."""
    if not data.startswith(_ZIP_SIGNATURE):
        return data if is_container(data) else None
    card = parse_document("card.json", _embedded_card(data), _GET_ORIGINAL).get("data")
    assets = card.get("assets") if isinstance(card, dict) else None
    icons = [a for a in assets if isinstance(a, dict) and a.get("type") == "icon"] if isinstance(assets, list) else []
    for icon in sorted(icons, key=lambda icon: icon.get("name") != "main"):
        uri = str(icon.get("uri"))
        if (scheme := _EMBEDDED_URI.match(uri)) and uri.lower().endswith(_ICON_SUFFIXES):
            return _archive_member(data, uri[scheme.end() :], MAX_PICTURE_BYTES)
    return None


def _embedded_card(data: bytes) -> bytes:
    """Returns the JSON of the card in a picture or an archive."""
    if _is_archive(data):
        return _archive_member(data, "card.json", MAX_DOCUMENT_BYTES)
    is_png = data.startswith(PNG_SIGNATURE)
    text = read_first_text(data, _CARD_KEYWORDS, 2 * MAX_DOCUMENT_BYTES) if is_png else _card_in_exif(data)
    if text is None:
        raise UnusableFileError(f"it is a picture with no character in it. {_GET_ORIGINAL}")
    if _BYTE_LIST.fullmatch(text):
        return bytes(map(int, text.split(b",")))
    try:
        return text if text.lstrip().startswith(b"{") else base64.b64decode(text + b"==", altchars=b"-_")
    except binascii.Error as error:
        raise UnusableFileError(f"the character in it is damaged. {_GET_ORIGINAL}") from error


def _is_archive(data: bytes) -> bool:
    """RisuAI also appends a CHARX archive to a JPEG."""
    return data.startswith(_ZIP_SIGNATURE) or (data.startswith(b"\xff\xd8") and zipfile.is_zipfile(io.BytesIO(data)))


def _archive_member(data: bytes, name: str, max_bytes: int) -> bytes:
    """Also looks in subfolders, since people unpack an archive and pack its folder again."""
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
        comment = comment.encode("latin-1", "replace")  # Undoes Pillow's decoding.
    if not isinstance(comment, bytes):
        return None
    if comment.startswith(b"UNICODE\0"):  # Writers disagree on the byte order, but a card starts with ASCII.
        comment = comment[8:].decode("utf-16-be" if comment[8:9] == b"\0" else "utf-16-le", "replace").encode()
    text = comment.removeprefix(b"ASCII").strip(b"\0 \r\n")
    # Cameras and image generators write comments too. "ey" and "ew" are the start of JSON in base64.
    is_card = text.startswith((b"ey", b"ew", b"123,")) or (text.startswith(b"{") and b'name"' in text)
    return text if is_card else None


def parse_document(file_name: str, data: bytes, format_hint: str) -> Document:
    """Parses a JSON or YAML mapping. Keys keep their spelling, so that an export loses nothing."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise UnusableFileError(f"its text is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. Shorten it.")
    text = decode_text(data).text
    if not text.strip():
        raise UnusableFileError(f"it is empty. {format_hint}")
    suffix = file_name.lower().rpartition(".")[2]
    is_json = suffix == "json" or (suffix not in ("yaml", "yml") and text.lstrip().startswith("{"))
    document = _parse_json(text, format_hint) if is_json else parse_yaml(text, format_hint, _MAX_DEPTH, _CardYamlLoader)
    if not isinstance(document, dict):
        raise UnusableFileError(f"it holds no named values. {format_hint}")
    return dict(_serializable(document, format_hint))


def write_yaml(document: Mapping[str, Any]) -> bytes:
    return yaml.dump(document, Dumper=_CardYamlDumper, allow_unicode=True, sort_keys=False, width=120).encode(
        errors="replace"
    )


def write_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, ensure_ascii=False, indent=2).encode(errors="replace")


def _parse_json(text: str, format_hint: str) -> object:
    try:
        return json.loads(text, strict=False)  # People put real line breaks in strings.
    except (ValueError, RecursionError) as error:
        raise UnusableFileError(f"it is not valid JSON ({error}). {format_hint}") from error


def _serializable(value: object, format_hint: str, depth: int = 1) -> Any:
    """Keeps only values that both JSON and YAML can write, and replaces lone surrogates, which UTF-8 cannot."""
    if isinstance(value, dict | list) and depth > _MAX_DEPTH:
        raise UnusableFileError(f"it is nested more than {_MAX_DEPTH} levels deep. {format_hint}")
    if isinstance(value, dict):
        return {
            _serializable(str(key), format_hint): _serializable(item, format_hint, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_serializable(item, format_hint, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, int | float | None):
        return value
    text = str(value).replace("\r\n", "\n").replace("\0", "")
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _CardYamlLoader(yaml.CSafeLoader):
    """Keeps names such as No and 007 as written, where YAML would read them as false and 7."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        is_typed = isinstance(node, yaml.ScalarNode) and not isinstance(value, str | None)
        is_exponent = isinstance(value, float) and "e" in node.value
        return node.value if is_typed and not is_exponent and str(value).lower() != node.value.lower() else value


class _CardYamlDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True  # `parse_yaml` refuses aliases.


def _represent_text(dumper: _CardYamlDumper, text: str) -> yaml.ScalarNode:
    # YAML keeps these only as escapes, in double quotes.
    has_odd_breaks = any(character in text for character in "\x85\u2028\u2029")
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, '"' if has_odd_breaks else "|" * ("\n" in text))


_CardYamlDumper.add_representer(str, _represent_text)
