"""The string formats that are enforced. Any other is an annotation."""

from typing import NamedTuple


class BuiltIn(NamedTuple):
    """A format that llguidance enforces itself. Both fields guide a reply's ending."""

    outline: str  # Matches at least every such string.
    example: str


BUILT_IN_FORMATS = {
    "duration": BuiltIn(r"P.*[0-9][A-Z]", "P1D"),
    "email": BuiltIn(r".+@.+", "a@a.a"),
    "hostname": BuiltIn(r".+", "a"),
    "ipv4": BuiltIn(r"[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+", "1.1.1.1"),
    "ipv6": BuiltIn(r".*:.*:.*", "::1"),
    "uri": BuiltIn(r".+:.*", "a:a"),
}

# llguidance's own dates include February 30, which Pydantic and Zod refuse.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_HEX = "[0-9A-Fa-f]"
_BEYOND_ASCII = r"\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U000efffd"
_JSON_POINTER = r"(?:/(?:[^~/]|~[01])*)*"


def _reference(letters: str, may_be_relative: bool) -> str:
    """RFC 3986 and 3987, less the inner form of an IP address."""

    def run(more: str) -> str:
        return rf"(?:[A-Za-z0-9\-._~!$&'()*+,;=@{letters}{more}]|%[0-9A-Fa-f]{{2}})*"

    literal_host = rf"//(?:{run(':')}@)?\[[0-9A-Fa-f:.]+\]"
    absolute = rf"[A-Za-z][A-Za-z0-9+.\-]*:(?:{literal_host})?{run(':/?')}"
    relative = rf"|{literal_host}{run(':/?')}|{run('')}(?:[/?]{run(':/?')})?"  # No colon in the first segment.
    return rf"(?:{absolute}{relative * may_be_relative})(?:#{run(':/?')})?"


FORMAT_PATTERNS = {
    name: rf"^(?:{pattern})\Z"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        **{  # Pydantic's names.
            f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}"
            for version in range(1, 9)
        },
        "uri-reference": _reference("", may_be_relative=True),
        "iri": _reference(_BEYOND_ASCII, may_be_relative=False),
        "iri-reference": _reference(_BEYOND_ASCII, may_be_relative=True),
        "uri-template": r"""(?:[^\x00-\x20"<>\\^`{|}]|\{[+#./;?&]?[A-Za-z0-9_%][A-Za-z0-9_%.,:*]*\})*""",
        "json-pointer": _JSON_POINTER,
        "relative-json-pointer": rf"(?:0|[1-9][0-9]*)(?:#|{_JSON_POINTER})",
        "idn-email": r"[^\x00-\x20@]+@[^\x00-\x20@]+",
    }.items()
}

KNOWN_FORMATS = frozenset({*BUILT_IN_FORMATS, *FORMAT_PATTERNS, "regex"})  # The last is only checked afterwards.
