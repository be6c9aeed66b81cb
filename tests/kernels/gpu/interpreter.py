"""Triton's interpreter, without the work that changes no result and takes two thirds of its time."""

import os
from dataclasses import replace
from functools import cache


def choose_the_interpreter():
    """For the rest of this process, which must not have imported Triton yet."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    # Each integer operation would be repeated in 64 bits, for an assertion that the interpreter never makes.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = replace(builder.options, sanitize_overflow=False)
    # Each call of a kernel or its helpers would patch `triton.language` anew, and each launch would undo that.
    interpreter._patch_lang = cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda scope: None
