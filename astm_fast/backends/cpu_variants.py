"""Which copies of the CPU kernels, one for each instruction set and precision, cannot run here."""

import json
from pathlib import Path

from astm_fast.bindings import extensions


def unavailable_variants() -> dict[str, str]:
    """Each variant that was not built or that this processor lacks, with the reason.

    The build lists its variants in `_cpu.json`, beside the module. The result is empty without that file, or
    without the module, for which `extensions.why_not("_cpu")` has the reason.

    Example:
        >>> unavailable_variants()
        {'neon': 'not built: it is for arm64 processors', 'avx512_bf16': 'this processor lacks it'}
    """
    module = extensions.load("_cpu")
    if module is None or not (listing := Path(str(module.__file__)).with_name("_cpu.json")).exists():
        return {}
    return {
        name: f"not built: {reason}" if reason else "this processor lacks it"
        for name, reason in json.loads(listing.read_text(encoding="utf-8")).items()
        if not hasattr(module, name)
    }
