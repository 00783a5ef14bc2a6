"""The other forms in which clients and presets write list-valued parameters."""

import json
import re

BAN_BIAS = -100


def read_list(value: object) -> object:
    """Text holds items between commas or line breaks; one bare number is a list of one."""
    if isinstance(value, str):
        return [item.strip() for item in re.split(r"[,\n]", value) if item.strip()]
    return [value] if type(value) is int else value


def read_strings(value: object) -> object:
    """Text holds JSON strings between commas, with or without the outer brackets."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if '"' not in text and text != "[]":
        return [item.strip(" ").replace("\\n", "\n") for item in value.split(",") if item.strip(" ")]
    try:
        return json.loads(text if text.startswith("[") else f"[{text.rstrip(',')}]", strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(r'give a list, or JSON strings between commas such as "\n", ":"') from error


def read_biases(value: object) -> object:
    """llama.cpp's clients send pairs of id and bias, with false for a ban."""
    if not isinstance(value, list):
        return value
    if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int | str) for pair in value):
        raise ValueError("give a map from token id to bias, or a list of [id, bias] pairs")
    return {token_id: BAN_BIAS if bias is False else bias for token_id, bias in value}
