"""Using a trained run: single clips, live streams and long recordings."""

from astm_fast.inference.explanation import Explanation
from astm_fast.inference.recognizer import Recognizer
from astm_fast.inference.segments import Event, Segment
from astm_fast.inference.stream import LivePrediction, Stream
from astm_fast.runs.prediction import Prediction

__all__ = ["Event", "Explanation", "LivePrediction", "Prediction", "Recognizer", "Segment", "Stream"]
