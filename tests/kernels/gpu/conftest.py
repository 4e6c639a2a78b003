"""These tests run on a card where there is one, and otherwise in Triton's interpreter."""

import dataclasses
import os

import pytest
import torch

# Triton reads this when it is first imported, so a run of the whole suite must set it earlier.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(scope="module", autouse=True)
def quicker_interpreter():
    """Nearly halves the interpreter's time, by leaving out work that has no effect."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch_language, builder = interpreter._patch_lang, interpreter.interpreter_builder

    def patch_once(function):
        """Every call of a device function would patch again what its kernel has patched."""
        language = function.__globals__.get("tl", tl.core)
        if tl.core.is_builtin(language.load):
            return patch_language(function)
        return interpreter._LangPatchScope()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once)
        # Outside debug mode, these checks are computed and never asserted.
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        patch.setattr(builder, "options", options)
        yield
