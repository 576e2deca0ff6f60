"""Counting repetitions with no training, in recordings and live."""

from astm_fast.repetitions.finder import Repetition
from astm_fast.repetitions.live import RepetitionCounter
from astm_fast.repetitions.recordings import find_repetitions

__all__ = ["Repetition", "RepetitionCounter", "find_repetitions"]
