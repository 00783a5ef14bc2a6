"""Character cards and pictures, as other programs write them."""

import base64
import io
import json
from pathlib import Path

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

SAMPLES = Path(__file__).parent / "samples"
ENTRY = {"keys": ["lamp"], "content": "The lamp burns whale oil.", "id": 7, "extensions": {"probability": 100}}
FIELDS = {
    "name": "Zoë",
    "description": "{{char}} keeps a lighthouse.\nShe lives alone.",
    "personality": "dry",
    "scenario": "A storm.",
    "first_mes": "Come in, {{user}}.",
    "mes_example": "<START>\n{{user}}: Cold?\n{{char}}: Always.",
    "alternate_greetings": ["Shut the door."],
    "system_prompt": "Play {{char}}.",
    "post_history_instructions": "Be brief.",
    "creator_notes": "For rainy days.",
    "tags": ["sea"],
    "createDate": "2024-01-02",
    "extensions": {"a": {"b": {"c": {"d": {"e": {"f": {"g": {"h": {"i": {"j": [1e-7, None, "No", "007"]}}}}}}}}}},
    "character_book": {"name": "Coast", "entries": [ENTRY]},
}
CARD = {"spec": "chara_card_v2", "spec_version": "2.0", "data": FIELDS}


def picture(image_format="PNG", size=(40, 60), **options):
    output = io.BytesIO()
    Image.new("RGB", size, "teal").save(output, image_format, **options)
    return output.getvalue()


def encoded(card):
    return base64.b64encode(json.dumps(card).encode()).decode()


def png_card(card=CARD, keyword="chara", add=PngInfo.add_text, **options):
    info = PngInfo()
    add(info, keyword, encoded(card), **options)
    return picture(pnginfo=info)


def exif_card(comment, image_format="WEBP"):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
    return picture(image_format, exif=exif)
