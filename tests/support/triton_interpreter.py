"""Spares Triton's interpreter work that it repeats or throws away. Every result stays the same."""

import dataclasses
import functools

from triton.runtime import interpreter


@functools.cache
def speed_up():
    _patch_the_language_once_per_launch()
    numpy_type, known = interpreter._get_np_dtype, {}

    def remembered(kind):
        name = kind.scalar.name
        return known[name] if name in known else known.setdefault(name, numpy_type(kind))

    interpreter._get_np_dtype = remembered
    # Each integer operation is repeated in 64 bits, for an assertion that is made only with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """The interpreter replaces all of Triton's functions whenever a kernel calls another."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_anew(*arguments, **named):
        scopes.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
