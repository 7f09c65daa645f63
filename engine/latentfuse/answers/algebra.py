"""The child process of `equivalence`: reads [gold, answer, tolerance] a line, and prints math-verify's verdict."""

from __future__ import annotations

import json
import logging
import re
import signal
import sys
from dataclasses import replace
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from latentfuse.answers.numerals import close, has_factors, number

_WITH_UNITS = LatexExtractionConfig()
# math-verify drops closing letters that could be a unit, such as the ab of `2ab` and the c of `a + b + c`.
_WITH_FACTORS = replace(_WITH_UNITS, normalization_config=replace(_WITH_UNITS.normalization_config, units=False))


def parsed(text: str, tolerance: float) -> list[Any]:
    if tolerance:  # a measurement: `p \approx 50.7 \mathrm{~atm}` is its number
        text = re.split(r"=|\\approx", text)[-1]
    if "%" not in text and (value := number(text, any_unit=tolerance > 0)) is not None:
        text = f"{value:f}"  # LaTeX reads 2e-9 as a multiple of Euler's number
    ends_in_factor = not tolerance and re.search(r"(?<![a-zA-Z])[a-zA-Z]{1,2}[\s$]*$", text)
    config = _WITH_FACTORS if ends_in_factor and has_factors(text.rpartition("=")[2]) else _WITH_UNITS
    return parse(f"\\boxed{{{text}}}", [config], parsing_timeout=0)


def real_value(forms: list[Any]) -> Decimal | None:
    expression = forms[0].rhs if forms and isinstance(forms[0], sympy.Eq) else forms and forms[0]
    if not isinstance(expression, sympy.Expr) or expression.is_Matrix or expression.free_symbols:
        return None
    value = expression.doit().evalf(50, chop=1e-300)
    return Decimal(str(value)) if value.is_Float or value.is_zero else None


def same(gold: str, answer: str, tolerance: float) -> bool:
    expected, given = parsed(gold, tolerance), parsed(answer, tolerance)
    inexact = any(isinstance(form, sympy.Basic) and form.has(sympy.Float) for form in expected + given)
    # math-verify rounds to six decimal places, which makes all small numbers equal.
    if tolerance or (inexact and "%" not in gold + answer and "=" not in gold):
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
