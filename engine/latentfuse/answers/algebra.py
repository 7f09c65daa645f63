"""The child process of `equivalence`: reads the arguments of `same` a line, and prints math-verify's verdict."""

from __future__ import annotations

import json
import logging
import re
import signal
import sys
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from latentfuse.answers.numerals import FRACTION, close, has_factors, number, tidy

_WITH_UNITS = LatexExtractionConfig()
# math-verify drops closing letters that could be a unit, such as the ab of `2ab` and the c of `a + b + c`.
_WITH_FACTORS = replace(_WITH_UNITS, normalization_config=replace(_WITH_UNITS.normalization_config, units=False))
_MIXED = re.compile(r"(?<![\w.^/])(\d+) (\d+)/(\d+)")
_CLOSING_UNIT = re.compile(r"(?<=\S)\s*\\(?:text|mathrm|mbox)\s*\{(?!\s*e\s*\}).*", re.DOTALL)


def _parse(text: str, config: LatexExtractionConfig) -> list[Any]:
    text = _MIXED.sub(r"\1\\frac{\2}{\3}", re.sub("[¼-¾⅐-⅞]", lambda fraction: tidy(fraction[0]), text))
    # A brace that closed the box early would hide the rest of the answer.
    depths = accumulate({"{": 1, "}": -1}.get(brace, 0) for brace in re.findall(r"\\.|[{}]", text))
    return [] if min(depths, default=0) < 0 else parse(f"\\boxed{{{text}}}", [config], parsing_timeout=0)


def _result(text: str) -> str:
    """A measurement, such as `p \\approx 50.7 \\mathrm{~atm}`, is what follows its last equals sign."""
    return re.split(r"=|\\approx|≈", text)[-1]


def parsed(text: str, tolerance: float) -> list[Any]:
    if tolerance:
        text = _result(text)
    if "%" not in text and (value := number(text, any_unit=tolerance > 0)) is not None:
        exact = Fraction(value).limit_denominator(10**9) if re.search(FRACTION, tidy(text)) else None
        text = str(exact) if exact else f"{value:f}"  # LaTeX reads 2e-9 as a multiple of Euler's number
    ends_in_factor = not tolerance and re.search(r"(?<![a-zA-Z])[a-zA-Z]{1,2}[\s$]*$", text)
    return _parse(text, _WITH_FACTORS if ends_in_factor and has_factors(text.rpartition("=")[2]) else _WITH_UNITS)


def _scalar(forms: list[Any]) -> sympy.Expr | None:
    expression = forms[0].rhs if forms and isinstance(forms[0], sympy.Eq) else forms and forms[0]
    return expression if isinstance(expression, sympy.Expr) and not expression.is_Matrix else None


def real_value(forms: list[Any]) -> Decimal | None:
    if (expression := _scalar(forms)) is None or expression.free_symbols:
        return None
    value = expression.doit().evalf(50, chop=1e-300)
    return Decimal(str(value)) if value.is_Float or value.is_zero else None


def _product(text: str) -> sympy.Expr | None:
    """A formula in which every letter is a positive factor, and `r (1 - x)` is no function."""
    text = re.sub(r"\\(?:left|right)\b", "", tidy(_result(text)).replace(r"\ell", " l").replace("²", "^2"))
    text = re.sub(r"\\[a-zA-Z]+|([a-zA-Z]) ?(?=\()", lambda it: rf"{it[1]} \cdot " if it[1] else it[0], text)
    if (expression := _scalar(_parse(text, _WITH_FACTORS))) is None:
        return None
    return expression.subs({it: sympy.Symbol(str(it).lower(), positive=True) for it in expression.free_symbols})


def measured(text: str, unit: str) -> Decimal | None:
    """How many of `unit` the text is: 1/3 for `m l^2 / 3` in `m l^2`, and none for `m l / 3`."""
    if unit:
        whole, one = _product(text), _product(unit)
        if whole is not None and one is not None and whole.free_symbols & one.free_symbols:
            return real_value([sympy.simplify(whole.doit() / one.doit())])
    value = real_value(parsed(text, 1.0))
    return real_value(parsed(_CLOSING_UNIT.sub("", _result(text)), 1.0)) if value is None else value


def same(gold: str, answer: str, tolerance: float, unit: str = "") -> bool:
    if tolerance or unit:
        value, other = measured(gold, unit), measured(answer, unit)
        if value is not None and other is not None:
            return close(value, other, tolerance)
        if unit and (value is not None or other is not None):
            return False
    expected, given = parsed(gold, tolerance), parsed(answer, tolerance)
    inexact = any(isinstance(form, sympy.Basic) and form.has(sympy.Float) for form in expected + given)
    # math-verify rounds to six decimal places, which makes all small numbers equal.
    if inexact and "%" not in gold + answer and "=" not in gold:
        values = real_value(expected), real_value(given)
        if values[0] is not None and values[1] is not None:
            return close(values[0], values[1], tolerance)
    return bool(verify(expected, given, timeout_seconds=0))


def main() -> None:
    logging.disable(logging.WARNING)  # math-verify warns that its own time limit is off
    same(r"\frac{1}{2}", "x + 1", 0.0)  # the parser builds its tables at first use
    print("ready", flush=True)
    # The kernel ends the process at the limit, even inside one endless integer operation or with the parent gone.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
        try:
            verdict = same(*json.loads(line))
        except Exception:  # sympy raises all kinds on nonsense
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
