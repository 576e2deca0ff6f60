"""Reading a run's description from any of its files."""

import os

from astm_fast.runs.exported import is_export, load_export
from astm_fast.runs.spec import PROTOTYPES, RunSpec, decode_spec
from astm_fast.runs.storage import opened


def load_spec(run: str | os.PathLike[str]) -> RunSpec:
    """Read a run's description, without its models and without PyTorch.

    Args:
        run: a run's folder, a checkpoint file or an `.astm` export.

    Returns:
        A `RunSpec`, with the run's `classes`, `layout`, `preprocessing`, `frame_rate` and `members`.

    Raises:
        ValueError: there is no such run, or it is damaged.

    Example:
        >>> spec = load_spec("run")
        >>> spec.classes, spec.preprocessing.frames
        (['kick', 'squat', 'wave'], 16)
    """
    if is_export(run):  # whose checksum covers the description too
        return load_export(run)
    with opened(run) as (file, description):
        names = [name for name in list(file.keys()) if name.startswith(PROTOTYPES)]
        return decode_spec(description, {name: file.get_tensor(name) for name in names})
