"""What the name of a column or of a JSON key means, however it is spelt."""

import re
from collections.abc import Iterable
from functools import lru_cache

from astm_fast.layouts import joint_key

SCORES = ("visibility", "score", "confidence", "conf", "likelihood", "probability", "prob", "visible", "vis")
# Below this `presence`, MediaPipe has placed a joint outside the picture. It is MediaPipe's own default.
LEAST_PRESENCE = 0.5
# A joint that is known by its number alone: `3`, `kp3` or `landmark_3`.
JOINT_NUMBER = re.compile(r"(?i:joint|landmark|keypoint|point|kpt?|lm|[jlp])?[ _]?(\d{1,9})(?:\.0*)?")
# Words in the name of something that has an x and a y, and is no joint's position.
_OTHER_QUANTITY = re.compile(
    r"bbox|bounding|orientation|rotation|quat|velocity|accel|gyro|^box|size"
    r"|(^|_)(box|rot|ori|orient|euler|ang|angles?|vel|speed|acc|force|moment|torque)(_|$)|._q$"
)
# Each role's usual names, best first, as `plain` gives them.
_NAMES = {
    "frame": "frame frameid frameindex frameidx framenumber framenum frameno framenr iter iteration",
    "time": "timestamp time timestampms timems timesec times seconds t",
    "person": "trackid trackerid trackingid personid person personindex personidx track bodyid body userid "
    "poseid individual playerid animalid",
    "joint": "landmarkid jointid keypointid landmarkindex jointindex keypointindex landmarkidx jointidx "
    "landmark joint keypoint jointtype landmarkname jointname keypointname bodypart node point pointid",
    "part": "handedness hand handlabel handtype handside landmarktype type part side",
    "label": "label class action activity classname",
    "video": "video videoid videoname videopath videofile clip clipid clipname recording recordingid take "
    "sequence sequenceid seqid",
    "fps": "fps framerate videofps",
}
# Names that have the role if none of the usual ones is there.
_PATTERNS = {
    "frame": r"(?!key|is|has|start|end|first|last|time).*frames?"
    r"(id|index|idx|number|num|no|nr|counter|count)?",
    "time": r"(elapsed|relative|video|frame|unix|epoch|date|device|capture|body)?(time|timestamp|ts|pts)?"
    r"(in)?(s|secs?|seconds|ms|msec|millis|milliseconds|us|usec|ns)?|(image|img|file|frame)(name|id|path|file)?",
    "person": r"(player|subject|animal|instance|object|human|skeleton|people|hand)"
    r"(id|index|idx|no|number)?|id|idx",
    "joint": r"name|id|index|idx",
}
_TIME_UNITS = {
    r".*(ms|msec|millis|milliseconds)": 1e-3,
    r".*(us|usec|microseconds)": 1e-6,
    r".*(ns|nanoseconds)": 1e-9,
    r".*(secs?|seconds)": 1.0,
}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """In lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def with_role(role: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that have `role`, the likeliest first."""
    ranked = [(rank, name) for name in names if (rank := _rank(role, name)) is not None]
    return [name for _, name in sorted(ranked, key=lambda pair: pair[0])]


def is_position(name: str) -> bool:
    """Whether coordinates under this name can be a joint's, as those of `hip_rot` or `bbox` cannot."""
    return not _OTHER_QUANTITY.search(joint_key(name))


def is_usual(role: str, name: str) -> bool:
    return plain(name) in _NAMES[role].split()


@lru_cache(maxsize=4096)
def _rank(role: str, name: str) -> int | None:
    key, usual = plain(name), _NAMES[role].split()
    if key in usual:
        return usual.index(key)
    if role == "time" and (key in ("frame", "frameid", "video", "body", "date", "device", "s", "in")):
        return None
    if key and role in _PATTERNS and re.fullmatch(_PATTERNS[role], key):
        return len(usual) + (len(key) <= len("index"))
    return None


def stated_time_unit(name: str, stamp: object) -> float | None:
    """The seconds in a unit of a time, from its key's name or from its form, as in `01:30.5`."""
    if isinstance(stamp, str) and re.search(r"\d:\d\d|\d\.\d\d\.\d\d", stamp):
        return 1.0
    if re.search(r"(?i)[\W_]s\W*$", name):  # `Time (s)`, which is `times` without its punctuation
        return 1.0
    return next((unit for pattern, unit in _TIME_UNITS.items() if re.fullmatch(pattern, plain(name))), None)


def as_id(value: object) -> str:
    """A person's id as text, and "" for the marks that trackers give to someone whom they do not follow."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return ""
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())
    return "" if text.lower() in ("-1", "nan", "none", "null") else text
