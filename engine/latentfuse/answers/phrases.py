"""Words after a number. Most are a unit, as in "3 cups", but some change it, as in "3 and a half" and "3 squared"."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from decimal import Decimal

from latentfuse.answers.numerals import FRACTION, SCALES, has_factors, leading_number, number, tidy, unstyled

_SPELLED = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen"
    "|eighteen|nineteen|twenty"
)
_COUNTS = {word: count for count, word in enumerate(_SPELLED.split("|"))} | {"a": 1, "an": 1}
_PARTS = {
    **{"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7},
    **{"eighth": 8, "ninth": 9, "tenth": 10, "eleventh": 11, "twelfth": 12, "sixteenth": 16},
    **{"twentieth": 20, "hundredth": 100, "thousandth": 1000, "millionth": 10**6},
}
_GROUPS = {"dozen": 12, "hundred": 100}
_COUNTED_AS = {"half": "halves", "quarter": "quarters|coins", "dozen": "dozens?", "hundred": "hundreds?"}
_SUBUNITS = {"cent": 100, "minute": 60, "second": 60, "inch": 12, "ounce": 16, "month": 12}
_COUNT, _PART, _GROUP = rf"\d{{1,9}}|{_SPELLED}", "|".join(_PARTS), "|".join(_GROUPS)
_END = r"(?![\w/]|[.,]\d| \w)"  # of the clause: "500 over 4 weeks" is no division
_GOES_ON = r"(?= (?:plus|minus|times|over|divided|is|or|and)\b)"


def _count(word: str) -> Decimal:
    return Decimal(_COUNTS.get(word, word))


def _plus(whole: Decimal, part: Decimal) -> Decimal:
    return whole + part.copy_sign(whole)


# Each pattern follows a number. Its function takes that number and the pattern's groups.
_CHANGES: dict[str, Callable[..., Decimal | None]] = {
    rf"[ -]and[ -]({_COUNT}|an?)[ -]({_PART})s?\b": lambda n, count, part: _plus(n, _count(count) / _PARTS[part]),
    rf" and ({FRACTION})": lambda n, fraction: (part := number(fraction)) and _plus(n, part) if n % 1 == 0 else None,
    rf" [a-z]+ and a half{_END}": lambda n: _plus(n, Decimal("0.5")),
    # "3 fifth graders" are three children.
    rf"[ -]({_PART})(?:s\b|(?= of\b)|(?!-){_END})": lambda n, part: n / _PARTS[part],
    rf" ({_GROUP})s?\b(?!-)": lambda n, group: n * _GROUPS[group],
    rf" (?:dollars?|hours?|minutes?|feet|foot|pounds?|years?)(?: and)? (\d\d?) ({'|'.join(_SUBUNITS)})(?:e?s)?\b": (
        lambda n, count, unit: _plus(n, _count(count) / _SUBUNITS[unit])
    ),
    rf" squared(?:{_END}|{_GOES_ON})": lambda n: n**2,
    rf" cubed(?:{_END}|{_GOES_ON})": lambda n: n**3,
    r" factorial\b": lambda n: Decimal(math.factorial(int(n))) if n in range(100) else None,
    rf" (?:raised )?to the power(?: of)? (\d\d?|{_SPELLED}){_END}": lambda n, power: n ** _count(power),
    rf" point ({_COUNT}){_END}": lambda n, digits: _plus(n, Decimal(f"0.{_COUNTS.get(digits, digits)}")),
    rf" plus ({_COUNT}){_END}": lambda n, other: n + _count(other),
    rf" minus ({_COUNT}){_END}": lambda n, other: n - _count(other),
    rf" (?:times|multiplied by) ({_COUNT}){_END}": lambda n, other: n * _count(other),
    rf" (?:over|divided by) ({_COUNT}){_END}": lambda n, other: n / _count(other),
    # These change the number too, to a value that is not worked out.
    rf" (?:or (?:more|less|fewer|{_SPELLED})\b|and (?:a bit|change|{_SPELLED}){_END}|(?:doubled|tripled|halved){_END}"
    rf"|(?:with (?:a )?)?remainder (?:of )?[1-9]\d*|[a-z]{{3,9}}(?:teenths|ieths|ionths)\b"
    rf"|(?:raised )?to the (?:\w+ power|{_PART}){_END}|(?:times (?:the )?)?(?:square )?root (?:of )?(?:{_COUNT})\b"
    rf"|(?:plus|minus|times|over|divided by|(?:more|less) than) (?:pi|[b-z]|{_SPELLED}){_END})": lambda n: None,
}
CHANGE = f"(?i:{'|'.join(_CHANGES)})"
_CHANGE = re.compile("|".join(_CHANGES))
_COUNTED = re.compile(rf"(.{{1,30}}?) ({_PART}|{_GROUP})s?\b(?: [^\W\d]+)*")
_IN_WORDS = re.compile(rf"(?:{_SPELLED})(?=$|{CHANGE})|an?(?= (?:{_PART}|{_GROUP})$)|(?=half$)")
_NOTE = re.compile(r"(?<=[\d}%])( ?)\(([^()=+<>\\]{1,60})\)(?=\.?$| ?[,;]| and )")
_NO_UNIT = re.compile(
    r"^(?:or|and|not|squared|cubed)\b|\b(?:mod|remainder|sin|cos|tan|log|ln)\b|(?<![\w^])\d+(?![\w-])"
)


def _spaced(text: str) -> str:
    return " ".join(unstyled(tidy(text)).split())


def counted(answer: str, question: str) -> str:
    """The 3 of "3 quarters" or "3 dozen", if the question counts quarters or dozens. Otherwise the answer as it is."""
    match = _COUNTED.fullmatch(_spaced(answer).lower())
    if not match or number(match[1]) is None:
        return answer
    word = _COUNTED_AS.get(match[2], f"{match[2]}s")
    return match[1] if re.search(rf"\b(?:{word})\b", question, re.IGNORECASE) else answer


def without_notes(text: str) -> str:
    """The text without units in brackets, such as ASDiv's `5 (figs)`. The factor of `5 (x)` stays."""

    def unit(note: re.Match[str]) -> str:
        space, words = note.groups()
        if scale := re.match(rf"%|percent\b|{'|'.join(SCALES)}", words):
            return f" {scale[0]}"
        named = re.search(r"[^\W\d]{3}|°|[ap]\.m", words) or (space and (words.isupper() or not has_factors(words)))
        return "" if named and not _NO_UNIT.search(words) else note[0]

    plain = re.sub(r"(?<=[a-z])\(s\)", "s", _spaced(text)) if "(" in text else ""
    return bare if (bare := _NOTE.sub(unit, plain)) != plain else text


def in_figures(text: str) -> str | None:
    """`3.5 cups` for "3 and a half cups". None if words change the number to a value that is not known."""
    plain = _spaced(text).lower().removesuffix(".")
    if spelled := _IN_WORDS.match(plain):
        text = plain = f"{_COUNTS.get(spelled[0], '1 ')}{plain[spelled.end() :]}"
    if not (start := leading_number(plain)):
        return text
    value: Decimal | None = start[0]
    rest = start[1]
    while _CHANGE.match(rest):
        match, change = next((it, change) for words, change in _CHANGES.items() if (it := re.match(words, rest)))
        try:
            value, rest = change(value, *match.groups()), rest[match.end() :]
        except ArithmeticError:  # "3 divided by 0"
            return None
        if value is None:
            return None
        text = f"{value:f}{rest}"
    return text
