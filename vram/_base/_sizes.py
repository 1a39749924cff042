"""Sizes as people type them."""

import numbers
import re
import warnings
from fractions import Fraction

LARGEST = 1 << 62

_TEXT = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*(?:([kmgtp])(i?b?)|b|bytes?)?", re.ASCII | re.IGNORECASE)
_EXAMPLES = "a whole number of bytes, or text such as '4GiB', '4 GB', '512m' or '1.5G'"


def parse_size(value: object, name: str, *, smallest: int = 1) -> int:
    """Bytes in `value`. GB is decimal; GiB, Gi and a bare G are binary. `name` is the argument, for errors."""
    if isinstance(value, str):
        nbytes = _parse_text(value)
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {_EXAMPLES}, not {type(value).__name__}")
    elif isinstance(value, numbers.Integral) or float(value).is_integer():
        nbytes = int(value)  # type: ignore[call-overload]
    else:
        nbytes = None
    if nbytes is None:
        raise ValueError(f"{name} must be {_EXAMPLES}, not {value!r:.80}")
    if not smallest <= nbytes <= LARGEST:
        raise ValueError(f"{name} must be between {smallest} and 2**62 bytes, not {value!r:.80}")
    return nbytes


def parse_typed_size(value: object, name: str, *, warn_only: bool = False) -> int:
    """For a card's memory or a RAM budget. Someone who types a small number with no unit hardly means bytes."""
    nbytes = parse_size(value, name)
    if isinstance(value, str) and nbytes < 1 << 20 and not any(map(str.isalpha, value)):
        unit = "GiB" if nbytes < 1024 else "MiB"
        message = f"{name} {nbytes} has no unit, and so means {nbytes} bytes: write {nbytes}{unit} or {nbytes}B"
        if not warn_only:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    return nbytes


def _parse_text(text: str) -> int | None:
    match = _TEXT.fullmatch(" ".join(text.split()))  # also turns no-break spaces into plain ones
    if match is None:
        return None
    amount, prefix, suffix = Fraction(match[1]), match[2], match[3]
    if prefix is None:
        return int(amount) if amount.denominator == 1 else None
    base = 1000 if suffix.lower() == "b" else 1024
    return int(amount * base ** ("kmgtp".index(prefix.lower()) + 1))
