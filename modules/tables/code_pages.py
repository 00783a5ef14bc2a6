"""Guesses a code page from the words that are not ASCII."""

import re

import chardet

# What spreadsheets and editors save. Each rarer candidate would only add wrong guesses.
_LATIN = ("cp1252", "cp1250", "cp1254", "cp1257", "mac-roman")
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5hkscs")
# What other code pages give when read as 1252: long runs beyond ASCII, a sign within a word, or a rare sign.
_GARBLED = re.compile(r"[^\0-\x7f]{4,}|[a-zà-ÿ][¡£¥¯³¹¼-¿×÷][a-zà-ÿ]|.?[ƒˆ˜\ufffd].?")
_MAX_GARBLED_SHARE = 0.1
_LEAD_IN_LATIN = 0.03
_LEAD_IN_OTHER_SCRIPTS = 0.12


def likeliest_code_page(words: bytes) -> str:
    """A few accents say little. While 1252, the most common, gives likely words, another needs a clear lead."""
    candidates = (*_LATIN, *_OTHER_SCRIPTS)
    results = chardet.detect_all(words, ignore_threshold=True, include_encodings=candidates, compat_names=False)
    scores = {result["encoding"]: result["confidence"] for result in results if result["encoding"]}
    western = re.sub(r"(.)\1{2,}", r"\1", words.decode("cp1252", "replace"))  # A price such as €€€€ is no run.
    is_garbled = sum(map(len, _GARBLED.findall(western))) > _MAX_GARBLED_SHARE * len(western)
    western_score = scores.pop("cp1252", 0)
    if not is_garbled:
        for name in scores:
            scores[name] -= _LEAD_IN_LATIN if name in _LATIN else _LEAD_IN_OTHER_SCRIPTS
        scores["cp1252"] = western_score
    return max(scores, key=lambda name: scores[name], default="cp1252")
