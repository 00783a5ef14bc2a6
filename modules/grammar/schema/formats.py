"""The string formats that are enforced. Any other is an annotation."""

# llguidance enforces these itself. Each outline matches at least every such string, and guides a reply's ending.
BUILT_IN_OUTLINES = {
    "date": r"[0-9]{4}-[0-9]{2}-[0-9]{2}",
    "time": r"[0-9]{2}:[0-9]{2}:[0-9]{2}.+",
    "date-time": r"[0-9]{4}-[0-9]{2}-[0-9]{2}.[0-9]{2}:[0-9]{2}:[0-9]{2}.+",
    "duration": r"P.*[0-9][A-Z]",
    "email": r".+@.+",
    "hostname": r".+",
    "ipv4": r"[0-9]+\.[0-9]+\.[0-9]+\.[0-9]+",
    "ipv6": r".*:.*:.*",
    "uri": r".+:.*",
    "uuid": r".{8}-.{4}-.{4}-.{4}-.{12}",
}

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
        "uri-reference": _reference("", may_be_relative=True),
        "iri": _reference(_BEYOND_ASCII, may_be_relative=False),
        "iri-reference": _reference(_BEYOND_ASCII, may_be_relative=True),
        "uri-template": r"""(?:[^\x00-\x20"<>\\^`{|}]|\{[+#./;?&]?[A-Za-z0-9_%][A-Za-z0-9_%.,:*]*\})*""",
        "json-pointer": _JSON_POINTER,
        "relative-json-pointer": rf"(?:0|[1-9][0-9]*)(?:#|{_JSON_POINTER})",
        "idn-email": r"[^\x00-\x20@]+@[^\x00-\x20@]+",
    }.items()
}

KNOWN_FORMATS = frozenset({*BUILT_IN_OUTLINES, *FORMAT_PATTERNS, "regex"})  # The last is only checked afterwards.
