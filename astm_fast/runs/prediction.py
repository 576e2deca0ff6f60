"""What a model says about one clip."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from astm_fast.runs.familiarity import KNOWN


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """What a model says about one clip.

    Attributes:
        label, confidence: the likeliest class, and its probability.
        probabilities: an array (classes,), in the order of `classes`.
        known: False if the clip is like nothing that the model was taught. `label` is then a mere guess.
        familiarity: about 1 for a clip like the training clips. It is `known` from `min_familiarity` on.
        oddity: what about the body's posture made the familiarity 0, such as "upside down"; or None.
        left_out: the people for whom the model had no slot, by their index in the clip.
        frames: the clip's length without its padding.

    Methods:
        top(k=5): the `k` likeliest classes with their probabilities, likeliest first.

    Example:
        >>> from astm_fast import Recognizer
        >>> prediction = Recognizer.load("run").predict("wave.npy")
        >>> prediction.top(1) == [("wave", prediction.confidence)]
        True
        >>> prediction.probabilities.shape
        (3,)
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
