"""What a model says about one clip."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from astm_fast.runs.familiarity import KNOWN


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """`probabilities` is in the order of `classes`.

    `left_out` lists, by their index in the clip, the people for whom the model had no slot. `familiarity`
    is about 1 for a clip like the training clips, and 0 for one with an `oddity`, such as "upside down".
    `frames` is the clip's length without its padding. `min_familiarity` is the limit of `known`.
    """

    classes: Sequence[str]
    probabilities: np.ndarray
    left_out: tuple[int, ...]
    _: KW_ONLY
    familiarity: float = 1.0
    oddity: str | None = None
    frames: int = 0
    min_familiarity: float = KNOWN

    @property
    def known(self) -> bool:
        """False if the clip is like nothing that the model was taught. `label` is then only the likeliest."""
        return self.familiarity >= self.min_familiarity

    @property
    def label(self) -> str:
        return self.classes[int(self.probabilities.argmax())]

    @property
    def confidence(self) -> float:
        return float(self.probabilities.max())

    def top(self, k: int = 5) -> list[tuple[str, float]]:
        """The `k` likeliest classes with their probabilities, likeliest first."""
        order = np.argsort(-self.probabilities, kind="stable")[: at_least_one("k", k)]
        return [(self.classes[i], float(self.probabilities[i])) for i in order]

    def __repr__(self) -> str:
        left_out = f", left_out={self.left_out}" if self.left_out else ""
        unknown = "" if self.known else ", known=False"
        return f"{type(self).__name__}({self.label!r}, confidence={self.confidence:.3f}{unknown}{left_out})"


def at_least_one(name: str, count: object) -> int:
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
    return int(count)
