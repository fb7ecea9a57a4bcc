"""Names that come from the data, made safe to print and to paste into a shell."""

import re
import shlex

# Control characters but for tabs and newlines, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """`text` with an escape such as `\\x1b` for each character that a terminal would obey."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def flag(option: str, value: str, name: str = "") -> str:
    """An option as it must be typed: `--table 'a b.csv'`, or with a `name`, `--column a='{key}.png'`."""
    return f"{option} {_quoted(name)}={_quoted(value, always=True)}" if name else f"{option} {_quoted(value)}"


def _quoted(word: str, always: bool = False) -> str:
    if visible(word) != word:  # only in $'...' does a shell turn the escapes back
        return "$'" + visible(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"
    quoted = shlex.quote(word)
    return f"'{word}'" if always and quoted == word else quoted
