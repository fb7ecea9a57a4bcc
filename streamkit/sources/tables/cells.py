"""The types of a table's columns, from its cells as programs and spreadsheets write them."""

import re
import unicodedata
import warnings
from collections.abc import Callable
from typing import Any

from streamkit.errors import ConfigError, StreamkitWarning

_INTEGER = r"[-+]?(?:0|[1-9][0-9]*)"  # with a leading zero it is a code, and stays text
_FLOAT = re.compile(rf"(?:{_INTEGER}(?:\.[0-9]*)?|[-+]?\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?[iI]nf")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# No list of labels has a sign, an exponent, or such digits after its comma.
_SURELY_DECIMAL = re.compile(r"[-+eE]|,0[0-9]|,[0-9]{5}")
_MILLIONS = re.compile(r"[-+]?(?:[0-9]{1,2}(?:[.,][0-9]{3}){2,}|[0-9]{3}(?:[.,]000){2,})")
NULL_WORDS = {"", "na", "n/a", "#n/a", "nan", "null", "none"}


def _number_form(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-").strip()


def _without_thousands(forms: dict[str, str]) -> dict[str, str] | None:
    """The cells as plain numbers, if they have thousands separators that can be read in only one way."""
    readings = []
    for group, point in ((",", "."), (".", ","), (" ", "."), (" ", ","), ("'", "."), ("\u2019", ".")):
        grouped = [cell for cell, form in forms.items() if group in form]
        whole = rf"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+|0|[1-9][0-9]*"
        if group == ",":
            whole += r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # India's 12,34,567
        number = re.compile(rf"[-+]?(?:{whole})(?:[{point}][0-9]+)?")
        if not grouped or not all(map(number.fullmatch, forms.values())):
            continue
        # 1,234 alone may be a decimal, 100,200,300 a list, and 12 345 678 a telephone number.
        typeset = any(re.search("['\u2019\u00a0\u202f]", cell) for cell in grouped)
        if typeset or any(point in form or _MILLIONS.fullmatch(form) for form in forms.values()):
            readings.append(
                {cell: form.replace(group, "").replace(point, ".") for cell, form in forms.items()}
            )
    return readings[0] if readings and all(other == readings[0] for other in readings) else None


def _may_be_lists(marked: list[str], separator: str) -> bool:
    """Whether cells such as 1,2 could be two labels each."""
    if any(map(_SURELY_DECIMAL.search, marked)):
        return False
    fractions = {form.partition(",")[2] for form in marked}
    # Semicolons speak for decimal commas, but what writes 1,10 for a number does not also write 1,2.
    padded = any(len(digits) > 1 and digits.endswith("0") for digits in fractions)
    return separator != ";" or (padded and len(set(map(len, fractions))) > 1)


def _numbers(forms: set[str], separator: str, what: str) -> Callable[[str], Any] | None:
    """The function that converts these cells, if all are numbers. Raises if their marks are ambiguous."""
    if all(re.fullmatch(_INTEGER, form) and len(form) < 21 and abs(int(form)) < 2**63 for form in forms):
        return int
    marked = sorted(form for form in forms if "," in form or "." in form)
    # Where the separator is a semicolon, the comma is the decimal mark and the point groups thousands.
    commas = separator != "," and marked and not any("." in form for form in marked)
    if not all(_FLOAT.fullmatch(form.replace(",", ".") if commas else form) for form in forms):
        return None
    if marked and (commas or separator == ";") and all(map(_GROUPED.fullmatch, marked)):
        raise ConfigError(
            f"{marked[0]!r} in {what} could be a decimal or thousands. Save the table with commas between "
            "its cells, decimal points, and no thousands separators."
        )
    if commas and _may_be_lists(marked, separator):
        return None
    if any(re.fullmatch(r"[-+]?[0-9]{16,}", form) for form in forms):
        return None  # an id, which floats would round
    return lambda form: float(form.replace(",", "."))


def _padded_twin(forms: set[str]) -> str | None:
    """A cell such as 1.10 in a column that also has 1.1. As numbers, two such codes would become one."""
    padded = (form for form in forms if re.fullmatch(r"[0-9]+\.[0-9]*[1-9]0+", form))
    return min((form for form in padded if form.rstrip("0") in forms), default=None)


def typed(cells: list[str], separator: str, what: str) -> list[Any]:
    """A column's cells as ints, floats or bools if all of them are, and else as text. Gaps become None."""
    forms = {cell: _number_form(cell) for cell in set(cells) if cell.strip().lower() not in NULL_WORDS}
    if forms and all(cell.strip().lower() in ("true", "false") for cell in forms):
        return [cell.strip().lower() == "true" if cell in forms else None for cell in cells]
    ungrouped = _without_thousands(forms)
    if ungrouped:
        forms, separator = ungrouped, ","
    convert = _numbers(set(forms.values()), separator, what) if forms else None
    twin = _padded_twin(set(forms.values())) if convert else None
    if convert and not twin:
        return [convert(forms[cell]) if cell in forms else None for cell in cells]
    odd = sorted(cell for cell, form in forms.items() if not _FLOAT.fullmatch(form.replace(",", ".")))
    odd = [cell for cell in odd if not cell.isdigit()]  # padded codes are meant as text
    commas = sorted(cell for cell in forms if "," in cell)
    if twin:
        message = (
            f"The cells in {what} are stored as text, because {twin.rstrip('0')} and {twin} would be the "
            "same number. If they are numbers, write them alike."
        )
        warnings.warn(message, StreamkitWarning, stacklevel=2)
    elif commas and not odd:
        message = (
            f"The cells in {what} are stored as text, because {commas[0]!r:.60} could be a number or a list. "
            "If they are numbers, write them with decimal points and no thousands separators."
        )
        warnings.warn(message, StreamkitWarning, stacklevel=2)
    elif odd and 2 * len(odd) <= len(forms):
        message = f"The numbers in {what} are stored as text, because {odd[0]!r:.60} is not a plain number."
        warnings.warn(message, StreamkitWarning, stacklevel=2)
    return [cell or None for cell in cells]
