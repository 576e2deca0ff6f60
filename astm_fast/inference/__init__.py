"""Using a trained run: single clips, live streams, long recordings and export."""

from astm_fast.inference.prediction import Prediction
from astm_fast.inference.recognizer import Recognizer
from astm_fast.inference.stream import LivePrediction, Stream
from astm_fast.inference.timeline import Segment

__all__ = ["LivePrediction", "Prediction", "Recognizer", "Segment", "Stream"]
