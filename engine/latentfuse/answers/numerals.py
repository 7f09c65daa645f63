"""Plain numbers and words as people and models write them. Most answers are one or the other, and need no algebra."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
POWER = r"[eE][-+]?\d{1,4}|\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\s*\^\s*(?:\{\s*[-+]?\d{1,4}\s*\}|[-+]?\d{1,4})"
CURRENCY = r"\\?[$€£¥₹]"
COMMAND = r"\\(?:text\w*|mathrm|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+"  # of LaTeX, with any words that it holds
FRACTION = r"\d{1,9}/\d{1,9}(?!\d|[.,]\d)|\\[dt]?frac ?(?:\{ ?\d{1,9} ?\}|\d) ?(?:\{ ?\d{1,9} ?\}|\d(?!\d))"
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?:(?P<whole>\d{{1,9}})(?: +|(?=\\)))?(?P<fraction>{FRACTION})|(?P<digits>{DIGITS}))"
    rf"(?P<power>{POWER})?"
)
_NO_FUNCTION = r"(?!(?:pi|sqrt|sin|cos|tan|log|ln|exp)\b|π|e\^)"
_WORDS = rf"{_NO_FUNCTION}(?:t-)?[^\W\d]{{2,}}(?:[ /][^\W\d]+|-[^\W\d]{{3,}})*"
# A few letters are a product, as in `2ab` and `2 t`, unless they are one of these.
_SHORT_UNITS = re.compile(
    r"[kcdmn]?m|in|ft|yd|mi|[km]?g|gm|lbs?|oz|m?l|cc|gal|qt|pt|m?s|sec|min|h|hrs?|wks?|mo|yrs?|mph|kph|kmh|deg|[ap]m"
    r"|st|nd|rd|th|sq|cu|pcs?|ct|rs|[kmgt]b|kwh?|hz|cal|usd"
)
_LETTERS = re.compile(r"(?:(?<=\d)[a-zA-Z]{3}|(?<![^\W\d])(?:[a-z]{2}|[a-zA-Z]))(?![^\W\d])")
_UNIT = re.compile(rf"(?:\\?%|°|\^\{{?\\circ\}}?)?\s*(?:{_WORDS}|\\(?:text|mbox)\s*\{{[^{{}}\d]*\}}(?:\^\d)?)?")
_ANY_UNIT = re.compile(rf"{_NO_FUNCTION}[^\W\d]|°|\^\s*\{{?\\circ|\\(?:text|mathrm|mbox|rm|mu|Omega|AA|%)")
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|tt)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}")
_PLAIN_FORMS = {0x2212: "-", 0x2044: "/"} | {
    0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)
}  # and full-width ASCII
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")


def tidy(text: str) -> str:
    """The same text with one kind of minus sign, exponent, root, fraction, thousands separator and space."""
    text = re.sub(r"\{,\}|,\\!\s*", ",", text.translate(_PLAIN_FORMS))
    text = re.sub(r"(?<=\d)⁻?[⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"√(\d+)", r"\\sqrt{\1}", re.sub(r"\^\((-?\d+)\)", r"^{\1}", text))
    text = re.sub(r"(?<!\\)\\[,;: ]|[~\u00a0\u2009\u202f]", " ", text)
    text = re.sub("[¼-¾⅐-⅞]", _as_latex, text)
    return re.sub(r"(?<=\d) (?=\d{3}(?!/?\d))", ",", text).strip()


def _as_latex(fraction: re.Match[str]) -> str:
    return r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", fraction[0]).split("\u2044"))


def unstyled(text: str) -> str:
    return _STYLE.sub(r"\1", text)


def wording(text: str) -> str:
    """What is left to compare of an answer in words: no styling, full stop or letter case."""
    words = (
        " ".join(re.sub(r"\\[dt]frac", r"\\frac", unstyled(text)).replace("$", "").split())
        .strip("*\"' ")
        .removesuffix(".")
    )
    if re.fullmatch(r"\([A-Za-z]\)", words):
        return words[1]
    return words.casefold() if re.fullmatch(r"[^\W\d]{2}[\w ,.'-]*", words) else words


def has_factors(text: str) -> bool:
    """Whether it holds an unknown, as `2ab` and `\\pi r^2 h` do, and `2kg` and `2 apples` do not."""
    return not all(_SHORT_UNITS.fullmatch(letters.lower()) for letters in _LETTERS.findall(re.sub(COMMAND, " ", text)))


def leading_number(text: str) -> tuple[Decimal, str] | None:
    """The value of the decimal, fraction or mixed number that a tidy text opens with, and the text after it."""
    text = re.sub(CURRENCY, "", text).strip()
    if not (match := _NUMBER.match(text)):
        return None
    size = (match["digits"] or "").replace(",", "")
    if fraction := match["fraction"]:
        terms = re.findall(r"\d+" if "/" in fraction else r"\{ ?\d+|\d", fraction)
        above, below = (int(term.lstrip("{")) for term in terms)
        if not below or (match["whole"] and above >= below):
            return None
        size = f"{Decimal(int(match['whole'] or 0) * below + above) / below:f}"
    exponent = re.findall(r"[-+]?\d+", match["power"] or "0")[-1]
    return Decimal(f"{match['sign']}{size}e{exponent}"), text[match.end() :]


def number(text: str, any_unit: bool = False) -> Decimal | None:
    """The value of a number with its currency or unit. `any_unit` reads `5 m` as metres, not as a product."""
    text = tidy(text)
    if not (start := leading_number(text) or leading_number(unstyled(text))):
        return None
    value, rest = start[0], start[1].removeprefix(".").lstrip()
    if not (_UNIT.fullmatch(rest) or (any_unit and _ANY_UNIT.match(rest))):
        return None
    product = len(rest) <= 3 and not re.search(rf"\d(?:{POWER})", text) and has_factors(f"1{start[1]}")
    return None if product and not any_unit else value


def scale(text: str) -> int:
    """The power of ten that a number's `%` or `million` stands for."""
    text = text.lower()
    return -2 if re.search(r"%|\bper ?cent\b", text) else sum(power for word, power in SCALES.items() if word in text)


def close(gold: Decimal, answer: Decimal, tolerance: float) -> bool:
    """Within a relative tolerance; with none, equal to six decimal places and to four digits, however small."""
    gap = abs(gold - answer)
    if tolerance:
        return gap <= abs(gold) * Decimal(str(tolerance))
    return gap <= min(Decimal("5e-7"), abs(gold) / 10_000)
