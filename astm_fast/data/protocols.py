"""The public data sets: what their file names say, and their standard splits."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

NTU_NAME = re.compile(
    r"S(?P<setup>\d{3})C(?P<camera>\d{3})P(?P<subject>\d{3})R\d{3}A(?P<action>\d{3})", re.IGNORECASE
)
NW_UCLA_NAME = re.compile(r"a\d\d_s(?P<subject>\d\d)_e\d\d_v(?P<camera>\d\d)$", re.IGNORECASE)
SMARTHOME_NAME = re.compile(
    r"(?P<action>[^/]+)_p(?P<subject>\d+)_r\d+_v\d+_c(?P<camera>\d+)(?:_pose3d)?$", re.IGNORECASE
)

NW_UCLA_CLASSES = (
    "pick up with one hand",
    "pick up with two hands",
    "drop trash",
    "walk around",
    "sit down",
    "stand up",
    "put on",
    "take off",
    "throw",
    "carry",
)

# NTU-60 has performers 1 to 40, so one list serves both releases.
_NTU_TRAIN_SUBJECTS = {
    *(1, 2, 4, 5, 8, 9, 13, 14, 15, 16, 17, 18, 19, 25, 27, 28, 31, 34, 35, 38, 45, 46, 47, 49, 50, 52, 53),
    *(
        54,
        55,
        56,
        57,
        58,
        59,
        70,
        74,
        78,
        80,
        81,
        82,
        83,
        84,
        85,
        86,
        89,
        91,
        92,
        93,
        94,
        95,
        97,
        98,
        100,
        103,
    ),
}
_SMARTHOME_TRAIN_SUBJECTS = {3, 4, 6, 7, 9, 12, 13, 15, 17, 19, 25}
_SMARTHOME_CROSS_VIEW_CLASSES = {
    *("Cutbread", "Drink.Frombottle", "Drink.Fromcan", "Drink.Fromcup", "Drink.Fromglass", "Eat.Attable"),
    *("Eat.Snack", "Enter", "Getup", "Leave", "Pour.Frombottle", "Pour.Fromcan", "Readbook", "Sitdown"),
    *("Takepills", "Uselaptop", "Usetablet", "Usetelephone", "Walk"),
}

Rule = Callable[[re.Match[str]], str | None]


@dataclass(frozen=True)
class Protocol:
    """`rule` gives the split of a clip from its matched name, or None for a clip that takes no part."""

    names: re.Pattern[str]
    rule: Rule


def _train_on(key: str, values: Iterable[int]) -> Rule:
    chosen = set(values)
    return lambda name: "train" if int(name[key]) in chosen else "test"


def _ntu60(rule: Rule) -> Rule:
    return lambda name: rule(name) if int(name["action"]) <= 60 else None


def _smarthome_views(*train: int) -> Rule:
    split: Mapping[int, str] = dict.fromkeys(train, "train") | {5: "val", 2: "test"}
    classes = {name.lower() for name in _SMARTHOME_CROSS_VIEW_CLASSES}
    return lambda name: split.get(int(name["camera"])) if name["action"].lower() in classes else None


# A data set's first protocol is its default.
PROTOCOLS = {
    "ntu120-xsub": Protocol(NTU_NAME, _train_on("subject", _NTU_TRAIN_SUBJECTS)),
    "ntu120-xset": Protocol(NTU_NAME, _train_on("setup", range(0, 1000, 2))),
    "ntu60-xsub": Protocol(NTU_NAME, _ntu60(_train_on("subject", _NTU_TRAIN_SUBJECTS))),
    "ntu60-xview": Protocol(NTU_NAME, _ntu60(_train_on("camera", (2, 3)))),
    "nw-ucla-xview": Protocol(NW_UCLA_NAME, _train_on("camera", (1, 2))),
    "smarthome-cs": Protocol(SMARTHOME_NAME, _train_on("subject", _SMARTHOME_TRAIN_SUBJECTS)),
    "smarthome-cv1": Protocol(SMARTHOME_NAME, _smarthome_views(1)),
    "smarthome-cv2": Protocol(SMARTHOME_NAME, _smarthome_views(1, 3, 4, 6, 7)),
}


def find_protocols(name: str) -> list[str]:
    """The protocols that `name` can mean: one for `ntu60-xsub`, several for `xsub`."""
    plain = re.sub(r"[\W_]", "", name.lower())
    return [full for full in PROTOCOLS if plain in (full.replace("-", ""), full.rpartition("-")[2])]
