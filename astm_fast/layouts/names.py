"""One vocabulary for joint names, however a file spells them."""

import re
import unicodedata
from functools import lru_cache

WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_SPELLINGS = {"l": "left", "r": "right", "center": "centre", "mid": "centre"}
_SYNONYMS = {
    "spine_base": "hip_centre",
    "centre_hip": "hip_centre",
    "pelvis": "hip_centre",
    "spine_centre": "spine",
    "torso": "spine",
    "spine_shoulder": "shoulder_centre",
    "centre_shoulder": "shoulder_centre",
}
_SIDES = ("left", "right")


@lru_cache(maxsize=4096)
def joint_key(name: str) -> str:
    """The form in which names are compared: `WristLeft`, `LWrist` and `left wrist` give `left_wrist`."""
    words = [
        _SPELLINGS.get(word.lower(), word.lower())
        for word in WORD.findall(unicodedata.normalize("NFKC", name))
    ]
    key = "_".join(sorted(words, key=lambda word: word not in _SIDES))
    return _SYNONYMS.get(key, key) or name
