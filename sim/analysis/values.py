"""Tells what kind of value stands at a place in a prompt, from its form and the label before it."""

import re
from typing import Final

_CONTEXT_BYTES: Final = 96
_MONTH: Final = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_WEEKDAY: Final = r"(?:(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?\b,? ?)"
_CLOCK: Final = r"(?:\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?(?:Z|[+-]\d\d:?\d\d)?)"
_DATE: Final = (
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d{{4}}年\d\d?月\d\d?日|"
    rf"{_MONTH} +\d\d?(?:st|nd|rd|th)?(?:,? \d{{4}})?|\d\d?(?:st|nd|rd|th)? {_MONTH}(?: \d{{4}})?)"
)
_BETWEEN: Final = r"""["'>]?\s*(?:[:=]|\bis\b)?\s*["'#]?"""
_WORD: Final = r"[^\W_][\w.'@+-]*"

# The first whose value covers the place wins.
_KINDS: Final = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("timestamp", rf"(?<!\d)({_WEEKDAY}?{_DATE}(?:(?:T|,? |,? at ){_CLOCK})?|{_CLOCK}|\b{_WEEKDAY})"),
        ("id", rf"(?:(?i:(?<![a-z])(?:id|uuid|nonce|token|trace))|[a-z]Id)\b{_BETWEEN}([\w.:-]+)"),
        ("timestamp", r"(?<![\w-])(1[5-9]\d{8}(?:\d{3}){0,3}(?:\.\d+)?|20\d{6}T?\d{6}Z?)(?![\w-])"),
        ("timestamp", rf"(?i:time|timestamp|date|now|today)\b{_BETWEEN}(\d[\d.:T/-]*)"),
        ("id", r"\b([0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|[0-9a-fA-F]{12,})\b"),
        ("user_name", r"([\w.+-]+@[\w-]+\.[\w.]+)"),
        (
            "user_name",
            r"(?i:(?:name|\buser|\bcustomer|\bclient|\bnamed|\bcalled|\bdear|\bhello|\bhi|\bassisting|\bhelping|"
            rf"\b(?:talking|speaking|chatting) (?:to|with)|\blogged in as)),?(?:\b|(?=_)){_BETWEEN}_?"
            rf"({_WORD}(?: [^\Wa-z\d_][\w'-]*){{0,2}})",
        ),
        ("id", r"\b((?=[\w-]*\d)[\w-]{6,})"),
        ("id", rf"(?i:request|session|conversation|ticket|order|run)\b{_BETWEEN}([\w-]*\d[\w-]*)"),
        ("user_name", r"\b(?:for|with) ([A-Z][a-z]+)\b"),
        ("user_name", r"\b([A-Z][a-z]+(?: [A-Z][a-z]+){1,2})\b"),
    )
]


def value_at(text: bytes, at: int) -> tuple[str, int] | None:
    """The kind of the value that covers a byte, and the byte at which it starts."""
    before = text[max(0, at - _CONTEXT_BYTES) : at].decode(errors="ignore")
    around = text[max(0, at - _CONTEXT_BYTES) : at + _CONTEXT_BYTES].decode(errors="ignore")
    for kind, pattern in _KINDS:
        match = pattern.search(around)
        while match and match.start(1) <= len(before):
            if len(before) <= match.end(1):
                return kind, at - len(before[match.start(1) :].encode())
            match = pattern.search(around, match.start() + 1)
    return None
