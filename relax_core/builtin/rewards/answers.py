"""Finds the answer in a reply, and reads plain numbers."""

import re
from decimal import Decimal

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_CURRENCY = re.compile(r"\\?[$€£¥₹]|(?<=[\d ])(?:dollars?|euros?|cents?)\b")
_NUMBER = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?")


def last_box(text: str) -> str | None:
    """What the last complete `\\boxed{...}` holds."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        if (close := closing_brace(text[box.end() : end])) is not None:
            return text[box.end() :][:close]
        end = box.start()  # This box never closes, so neither does one around it.
    return None


def closing_brace(text: str) -> int | None:
    """Where a brace opened just before `text` closes."""
    depth = 1
    for token in _BRACE_OR_ESCAPE.finditer(text):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.start()
    return None


def last_tagged(text: str) -> str | None:
    """What the last complete `<answer>...</answer>` holds."""
    _, opened, answer = text.rpartition("</answer>")[0].rpartition("<answer>")
    return answer.strip() if opened else None


def plain_number(text: str) -> Decimal | None:
    """The value of text such as `-3`, `1e-05` or `**$1,250.00**`; None for anything more than a number."""
    bare = _CURRENCY.sub("", text).replace("{,}", ",").replace("\\!", "").replace("\N{MINUS SIGN}", "-")
    bare = bare.lstrip("* \t\r\n").rstrip("*. \t\r\n")
    return Decimal(bare.replace(",", "")) if _NUMBER.fullmatch(bare) else None
