"""NTU RGB+D's `.skeleton` text files.

A file is a frame count; for each frame a body count; for each body a line of 10 fields (the first is its id),
the joint count 25, and a line of 12 fields for each joint (x, y and z first). The data set is 30 GB of such
text, so the reader finds all fields at once and converts only the three that it needs, all in NumPy.
"""

import codecs
from pathlib import Path

import numpy as np

from astm_fast.data.clip import NobodyError, mark_missing
from astm_fast.data.limits import MAX_FRAMES, MAX_PEOPLE
from astm_fast.data.people import GHOST_FRAMES, Track, join_tracks, split_tracks
from astm_fast.data.protocols import NTU_NAME
from astm_fast.data.ranking import rank_by_travel
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import LAYOUTS

_JOINTS, _BODY_FIELDS, _JOINT_FIELDS = 25, 10, 12
_FIELDS_A_BODY = _BODY_FIELDS + 1 + _JOINTS * _JOINT_FIELDS
_COORDINATES = _BODY_FIELDS + 1 + _JOINT_FIELDS * np.arange(_JOINTS)[:, None] + np.arange(3)
_KEPT_PEOPLE = 2
# Kinect sees bodies in chairs and tables: wider than this share of their height, in this share of frames.
# Both follow PYSKL's preparation of NTU.
_FURNITURE_WIDTH, _FURNITURE_FRAMES = 0.8, 0.7

# A plain number is `d.dddd` in at most _WIDTH characters: what each is worth, in units of the last one.
_WIDTH = 16
_PLACES = np.array([10.0 ** (_WIDTH - 2), 0, *10.0 ** np.arange(_WIDTH - 3, -1, -1)])
_LEADING = np.where(np.tri(_WIDTH + 1, _WIDTH, -1), 255, 0).astype(np.uint8)


class _Fields:
    """The fields of a text, by number."""

    def __init__(self, text: bytes) -> None:
        self.text = b"".join([b"\n", text.removeprefix(codecs.BOM_UTF8), b" " * (_WIDTH + 1)])
        self.chars = np.frombuffer(self.text, np.uint8)
        solid = self.chars > ord(" ")
        solid[-1] = True  # one more start follows the last field, so field i ends before starts[i + 1]
        self.starts = np.flatnonzero(solid[1:] > solid[:-1])
        self.starts += 1
        self.size, self._starts = len(self.starts) - 1, self.starts.data  # a memoryview is quick to index

    def __getitem__(self, field: int) -> bytes:
        return self.text[self._starts[field] : self._starts[field + 1]].rstrip()

    def count(self, field: int, limit: int, what: str) -> int:
        if field >= self.size:
            raise self.fault(field, "the file is cut short")
        if not (word := self[field]).isdigit():
            raise self.fault(field, f"expected the number of {what}, found {_shown(word)}")
        if len(word) > 18 or int(word) > limit:
            raise self.fault(field, f"claims {_shown(word)} {what}; the limit is {limit:,}")
        return int(word)

    def numbers(self, fields: np.ndarray) -> np.ndarray:
        """The same values as `float` gives, which is called only for those that are not plain."""
        starts = self.starts[fields]
        negative = self.chars[starts] == ord("-")
        starts += negative
        lengths = self.starts[fields + 1] - 1 - starts
        windows = np.ndarray(len(self.text) - _WIDTH + 1, f"V{_WIDTH}", self.text, strides=1)
        digits = windows[starts].view(np.uint8).reshape(-1, _WIDTH) - ord("0")
        digits[:, 1] += ord("0") - ord(".")
        digits &= _LEADING.take(lengths, axis=0, mode="clip")
        values = np.einsum("nw,w", digits, _PLACES) / _PLACES[0]
        values *= 1 - 2.0 * negative
        unusual = (lengths < 1) | (lengths > _WIDTH) | (digits[:, 1] != 0)
        unusual[np.flatnonzero(digits > 9) // _WIDTH] = True
        for i, field in zip(np.flatnonzero(unusual).tolist(), fields[unusual].tolist(), strict=True):
            try:
                values[i] = float(self[field])
            except ValueError:
                raise self.fault(field, f"{_shown(self[field])} is not a number") from None
        return values

    def fault(self, field: int, cause: str) -> ValueError:
        """An error at a field, or at an earlier line whose wrong number of fields shifted the rest."""
        lines = self.text[: self.starts[min(field, self.size)]].replace(b"\r\n", b"\n").split(b"\n")
        for number, line in enumerate(lines[:-1]):
            if (count := len(line.split())) not in (0, 1, _BODY_FIELDS, _JOINT_FIELDS):
                return ValueError(f"line {number}: {count} fields, where a joint has {_JOINT_FIELDS}")
        return ValueError(f"line {len(lines) - 1}: {cause}")


def read_skeleton(path: Path) -> RawClip:
    fields = _Fields(path.read_bytes())
    length = fields.count(0, MAX_FRAMES, "frames")
    frames, bodies, field = [], [], 1
    for frame in range(length):
        count = fields.count(field, MAX_PEOPLE, "bodies")
        field += 1
        for _ in range(count):
            if field + _FIELDS_A_BODY > fields.size:
                raise fields.fault(fields.size, f"the file is cut short in frame {frame + 1} of {length}")
            if (joints := fields[field + _BODY_FIELDS]) != b"25":
                raise fields.fault(field + _BODY_FIELDS, f"expected 25 joints, found {_shown(joints)}")
            frames.append(frame)
            bodies.append(field)
            field += _FIELDS_A_BODY
    if field < fields.size:
        raise fields.fault(field, f"the file goes on after its {length} frames")

    wanted = np.array(bodies, np.int64)[:, None, None] + _COORDINATES
    with np.errstate(over="ignore"):
        poses = fields.numbers(wanted.ravel()).astype(np.float32).reshape(wanted.shape)
    tracks = split_tracks([fields[body] for body in bodies], np.array(frames), mark_missing(poses, False))
    if not tracks:
        raise NobodyError
    tracks = [track for track in tracks if len(track[0]) > GHOST_FRAMES] or tracks
    if len(tracks) > 1:
        tracks = [track for track in tracks if not _is_furniture(track)] or tracks
    points = join_tracks(tracks, length, 3)
    if len(points) > 1:
        points = points[rank_by_travel(np.moveaxis(points[None, ..., :3], -1, 0))[0, :_KEPT_PEOPLE]]
    name = NTU_NAME.search(path.stem)
    return RawClip(
        points,
        scored=False,
        joints=LAYOUTS["ntu25"].joints,
        layout=LAYOUTS["ntu25"],
        label=f"A{name['action']}" if name else None,
    )


def _is_furniture(track: Track) -> bool:
    places = track[1][..., :2]
    width, height = (np.fmax.reduce(places, axis=1) - np.fmin.reduce(places, axis=1)).T
    return bool((width > _FURNITURE_WIDTH * height).mean() >= _FURNITURE_FRAMES)


def _shown(word: bytes) -> str:
    return repr(word[:24].decode(errors="replace"))
