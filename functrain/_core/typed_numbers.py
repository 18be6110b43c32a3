"""Numbers as people type them. Text with two readings is refused."""

import math
import re

_PLAIN = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WITH_COMMAS = re.compile(r"[1-9]\d{0,2}(,\d{3})+", re.ASCII)
_WITH_A_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}", re.ASCII)  # 2.000 is 2000 in much of the world
_LARGEST_WHOLE = 2**53


def read_number(name: str, text: str) -> float:
    """A number as Python writes it, such as `1.25e-4`. A comma has two readings, and raises."""
    text = text.strip()
    if not _PLAIN.fullmatch(text):
        hint = ", with no comma" if "," in text else ""
        raise ValueError(f"{name} must be a number such as 0.5 or 1.25e-4{hint}, got {text!r}")
    number = float(text)
    is_lost = number == 0 and re.match(r"[^eE]*[1-9]", text)
    if not math.isfinite(number) or is_lost:
        raise ValueError(f"{name} is outside the range of a float, got {text!r}")
    return number


def read_whole(name: str, text: str) -> int:
    """A whole number, such as `600000`, `600,000`, `600_000` or `6e5`."""
    text = text.strip()
    digits = text.replace(",", "") if _WITH_COMMAS.fullmatch(text) else text
    if not _PLAIN.fullmatch(digits) or _WITH_A_POINT.fullmatch(digits):
        raise _not_whole(name, text)
    number = read_number(name, digits)
    if not number.is_integer():
        raise _not_whole(name, text)
    if abs(number) >= _LARGEST_WHOLE:
        raise ValueError(f"{name} is too large, got {text!r}")
    return int(number)


def read_wholes(name: str, text: str) -> list[int]:
    """Whole numbers between commas or spaces, with or without brackets around them."""
    refuse_thousands(name, text)
    items = text.strip().strip("[]()").replace(",", " ").split()
    return [read_whole(name, item) for item in items]


def refuse_thousands(name: str, text: str) -> None:
    """Where a list may stand, `2,000` is either one number or two."""
    if re.search(r"(?<!\d)\d{1,3},\d{3}(?!\d)", text):
        raise ValueError(
            f"a comma in {name} may mark thousands or the next number, got {text!r}. "
            "Write thousands with no comma, and put a space after each comma of a list"
        )


def _not_whole(name: str, text: str) -> ValueError:
    return ValueError(f"{name} must be a whole number such as 2000, 2,000 or 2e3, got {text!r}")
