"""Triton's interpreter, without two habits that take most of its time and change no result."""

from dataclasses import replace

from triton.runtime import interpreter


def quicken():
    # It patches Triton anew for every call inside a kernel. Once for each module in a launch is enough.
    launch, patch, done = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()
    interpreter.GridExecutor.__call__ = lambda *given, **named: done.clear() or launch(*given, **named)
    interpreter._patch_lang = lambda it: None if it.__module__ in done else done.add(it.__module__) or patch(it)
    # It repeats integer arithmetic in 64 bits for an assertion of no overflow, which it makes only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
