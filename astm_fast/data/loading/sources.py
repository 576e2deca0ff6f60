"""Finding the clips in a folder, and what their places say about their classes and splits."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from astm_fast.data.clip import NobodyError
from astm_fast.data.readers import clip_suffixes, formats_for, get_format, read_raw, unread_format
from astm_fast.data.readers.annotation_formats import FORMAT_NAMES, LABELS, SIMBA, Format, annotation_format
from astm_fast.data.readers.archives import PICKLE_SUFFIXES, agcn_labels, is_archive
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.frame_folders import group_frames
from astm_fast.data.readers.text_files import holds_numbers
from astm_fast.data.rows import is_single_frame
from astm_fast.data.splits import parse_split
from astm_fast.data.store import POINTS_FILE

_LAYOUT_FILE = re.compile(r"(layout|parents)(\.(ya?ml|json|txt))?", re.IGNORECASE)
_NOTE_FILE = re.compile(r"(readme|licen[cs]e|meta(data)?|info|labels|classes|config)(\.\w+)?", re.IGNORECASE)
_ANNOTATIONS_FILE = re.compile(r"annotations\.[ct]sv", re.IGNORECASE)
# Among keypoint files that were made from videos, this lists the videos that gave none.
BAD_VIDEOS_FILE = "bad_videos.txt"
# A run has these from its start, before any checkpoint.
_RUN_FILES = frozenset({"run.json", "settings.yaml"})
# NTU's two archives unpack into folders that are not classes.
_NTU_FOLDER = re.compile(r"nturgb\+?d_skeletons.*")
# Only files of these kinds, and no larger than this, are looked into for being single frames.
_FRAME_SUFFIXES, _MOST_FRAME_BYTES = (".json", ".npy", ".txt"), 2 << 20
_MOST_BAD_FRAMES = 3
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "holdout", "heldout", "held", "hold", "unseen"},
    "eval": {"eval", "evaluation"},
}


class Entry(NamedTuple):
    """A clip on disk. `loose` marks a file beside class folders, which may well be no clip."""

    id: str
    path: str
    size: int
    split: str | None = None
    label: str | None = None
    loose: bool = False


@dataclass
class Source:
    """What a data path holds. The fingerprint changes whenever a file that matters does.

    The user has `vouched` for annotations that are named so, or with an option. Their rows about
    `bad_videos` are passed over.
    """

    path: Path
    clips: list[Entry] = field(default_factory=list)
    archives: list[Path] = field(default_factory=list)
    layout_file: Path | None = None
    annotations: dict[Path, Format] = field(default_factory=dict)
    vouched: bool = False
    tier: str | None = None
    bad_videos: list[Entry] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    fingerprint: str = ""


class _Listing(NamedTuple):
    """The clips under a folder, with relative paths as ids, a stamp of each clip file, and the rest."""

    clips: list[Entry]
    stamps: list[str]
    annotations: dict[Path, Format]
    strays: list[str]


def list_clips(folder: str | os.PathLike[str], format: str | None = None) -> list[Path]:
    """Every clip under a folder, in order, as paths that `read_clip` takes. Stray files are passed over.

    Args:
        folder: which is searched at any depth.
        format: the clips are then the files with its extensions, or else those with the commonest one.

    Example:
        >>> [path.as_posix() for path in list_clips("clips")[:2]]
        ['clips/kick/0.npy', 'clips/kick/1.npy']
    """
    return [Path(entry.path) for entry in _walk(Path(folder), format).clips]


def list_annotations(folder: Path) -> list[Path]:
    """Every file under `folder` that holds annotations and no keypoints."""
    return [path for path, form in _walk(folder).annotations.items() if form is not SIMBA]


def is_annotation_file(path: Path) -> bool:
    """Whether a file holds annotations and no keypoints. As a data path, it stands for its folder."""
    return _annotation_format(path) not in (None, SIMBA)


def scan(path: Path, annotations: Path | None = None, format: str | None = None) -> Source:
    """What `path` holds. `annotations`, a file or a folder, take the place of those that it has."""
    if not path.exists():
        raise ValueError(f"{path}: no such file or folder")
    if is_annotation_file(path):
        return scan(
            path.parent, annotations or (None if _ANNOTATIONS_FILE.fullmatch(path.name) else path), format
        )
    named = _named_annotations(annotations) if annotations else {}
    if path.is_dir():
        found, stamps, beside, strays = _walk(path, format)
        own = {file: form for file, form in beside.items() if _ANNOTATIONS_FILE.fullmatch(file.name)}
        source = Source(path, annotations=own or beside, vouched=bool(own), strays=strays)
        no_clips = {os.path.abspath(file) for file, form in named.items() if form is not SIMBA}
        _classify(
            source, [entry for entry in found if not named or os.path.abspath(entry.path) not in no_clips]
        )
    elif is_archive(path):
        # One file of 2s-AGCN's is one split, and the others lie beside it.
        siblings = sorted(filter(agcn_labels, path.parent.iterdir())) if agcn_labels(path) else [path]
        source, stamps = Source(path, archives=siblings), []
    elif named or path.suffix.lower() in (".csv", ".tsv"):  # one recording; a table may hold its own labels
        source = Source(path, clips=[Entry(path.stem, str(path), path.stat().st_size)])
        source.layout_file, stamps = layout_file_near(path.parent), [_stamp(path.name, path.stat())]
        source.annotations = {path: SIMBA} if annotation_format(path) else {}
    else:
        raise ValueError(
            f"{path}: not a data set; give the folder that holds a folder of clips for each class"
        )
    if named:
        source.annotations, source.vouched = named, True
    _choose_annotations(source)
    extras = [
        source.layout_file,
        path / BAD_VIDEOS_FILE,
        *source.annotations,
        *source.archives,
        *map(agcn_labels, source.archives),
    ]
    stamps += [_stamp(file.name, file.stat()) for file in extras if file and file.exists()]
    suffixes = {os.path.splitext(entry.path)[1] for entry in source.clips}
    readers = [get_format(format)] if format else [kind for end in suffixes for kind in formats_for(end)]
    stamps += sorted({reader.version for reader in readers if reader.version})
    source.fingerprint = hashlib.sha256("\n".join(stamps).encode(errors="replace")).hexdigest()
    return source


def _annotation_format(path: Path) -> Format | None:
    return annotation_format(path, vouched=bool(_ANNOTATIONS_FILE.fullmatch(path.name)))


def _named_annotations(path: Path) -> dict[Path, Format]:
    if not path.exists():
        raise ValueError(f"{path}: no such file or folder")
    form = annotation_format(path, vouched=True)
    if named := {path: form} if form else _walk(path).annotations if path.is_dir() else {}:
        return named
    raise ValueError(f"{path}: it holds no annotations in a known format: {FORMAT_NAMES}")


def _choose_annotations(source: Source) -> None:
    """Of those that were found by their sign, keep what can apply. Two formats are two opinions."""
    if source.archives and not source.vouched:
        source.annotations = {}
    # A table of labels beside actions says something else of each recording.
    timed = {file: form for file, form in source.annotations.items() if form is not LABELS}
    source.annotations = timed or source.annotations
    if len(examples := {form.name: file for file, form in source.annotations.items()}) > 1:
        kinds = " and ".join(f"{file.name} ({name})" for name, file in examples.items())
        raise ValueError(f"{source.path}: it has annotations in {kinds}; choose with --annotations")


def is_one_clip(path: Path, format: str | None = None) -> bool:
    """Whether `path` is a clip's file or one video's frames, as opposed to a data set."""
    if not path.is_dir():
        return bool(format or not is_archive(path)) and not is_annotation_file(path)
    has_folders = any(entry.is_dir() and not entry.name.startswith(".") for entry in path.iterdir())
    return not has_folders and list_clips(path, format) == [path]


def layout_file_near(path: Path) -> Path | None:
    """The layout file of the data set that the folder `path` is part of, as far down as `split/class`."""
    path = Path(os.path.abspath(path))
    for folder in [path, *path.parents[:2]]:
        with suppress(OSError):
            names = filter(_LAYOUT_FILE.fullmatch, sorted(os.listdir(folder), key=len))
            if files := [folder / name for name in names if (folder / name).is_file()]:
                return files[0]
    return None


def is_note(path: str) -> bool:
    """Whether a file's name says that it describes the data, whatever its format."""
    name = path.rpartition("/")[2]
    patterns = _LAYOUT_FILE, _ANNOTATIONS_FILE, _NOTE_FILE
    return name == BAD_VIDEOS_FILE or any(pattern.fullmatch(name) for pattern in patterns)


def _stamp(name: str, stat: os.stat_result) -> str:
    return f"{name} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _walk(root: Path, format: str | None = None, suffix: str = "") -> _Listing:
    found, stamps, annotations, strays = listed = _Listing([], [], {}, [])
    suffixes = (suffix,) if suffix else clip_suffixes(format)
    kinds = {end: formats_for(end) for end in suffixes}

    def is_clip_file(item: os.DirEntry[str], files: dict[str, os.DirEntry[str]]) -> bool:
        stem, end = os.path.splitext(item.name)
        if format or end.lower() not in kinds:
            return end.lower() in kinds
        if end.lower() == ".txt" and len(kinds[".txt"]) == 1:  # prose is no table
            return item.is_file() and holds_numbers(item.path)
        twins = filter(None, (files.get(stem + twin) for twin in kinds[end.lower()][0].twins))
        return all(is_annotation_file(Path(twin.path)) for twin in twins)

    def visit(folder: str, prefix: str, above: frozenset[str]) -> None:
        with os.scandir(folder) as listing:
            items = sorted(
                (entry for entry in listing if not entry.name.startswith((".", "~$", "__MACOSX"))), key=_name
            )
        names, real = [item.name for item in items], os.path.realpath(folder)
        is_output = POINTS_FILE in names or _RUN_FILES.issubset(names)
        if real in above or (prefix and is_output):
            return
        files = {entry.name: entry for entry in items if not entry.is_dir() and not is_note(entry.name)}
        videos = _videos_among(files, suffixes, format)
        frames = {name for names in videos.values() for name in names}
        for item in items:
            name = item.name
            form = None if name in frames else _annotation_format(Path(item.path))
            if form:
                annotations[Path(item.path)] = form
            if form and form is not SIMBA:
                continue
            if item.is_dir():
                visit(item.path, f"{prefix}{name}/", above | {real})
            elif name not in frames and not (name in files and is_clip_file(item, files)):
                strays.append(prefix + name)
            else:
                stat = item.stat(follow_symlinks=item.is_file())  # a broken link fails later, with the rest
                stamps.append(_stamp(prefix + name, stat))
                if name not in frames:
                    found.append(Entry(prefix + name, item.path, stat.st_size))
        readable = (name for name in files if os.path.splitext(name)[1].lower() in suffixes)
        own_folder = bool(videos) and len(group_frames(readable)) == 1
        for video, own in videos.items():
            path = folder if len(videos) == 1 and own_folder else f"{folder}/{video}"
            size = sum(files[name].stat(follow_symlinks=files[name].is_file()).st_size for name in own)
            found.append(Entry(f"{prefix}{video}.json", path, size))

    visit(str(root), "", frozenset())
    if format and not found and not suffix and (usual := _usual_suffix(strays)):
        return _walk(root, format, usual.lower())
    return listed


def _usual_suffix(strays: list[str]) -> str:
    kinds = Counter(os.path.splitext(stray)[1] for stray in strays if not is_note(stray))
    return max(kinds, key=kinds.__getitem__, default="")


def _videos_among(
    files: dict[str, os.DirEntry[str]], suffixes: Container[str], format: str | None
) -> dict[str, list[str]]:
    """The names of the files that are single frames, by video. The first that shows anyone tells for all."""
    videos: dict[str, list[str]] = {}
    for suffix in filter(suffixes.__contains__, _FRAME_SUFFIXES):
        groups = group_frames(name for name in files if name.lower().endswith(suffix))
        groups = {video: own for video, own in groups.items() if not annotation_format(files[own[0][1]].path)}
        if _are_frames((files[name] for group in groups.values() for _, name in group), format):
            videos |= {video: [name for _, name in group] for video, group in groups.items()}
    return videos


def _are_frames(files: Iterable[os.DirEntry[str]], format: str | None) -> bool:
    bad = 0
    for file in files:
        try:
            with naming(file.name):
                if (size := file.stat().st_size) > _MOST_FRAME_BYTES:
                    return False
                if size:
                    return is_single_frame(read_raw(Path(file.path), format))
        except NobodyError:
            continue
        except ValueError:
            if (bad := bad + 1) == _MOST_BAD_FRAMES:
                break
    return False


def _name(item: os.DirEntry[str]) -> str:
    return item.name


def _classify(source: Source, found: list[Entry]) -> None:
    layouts = sorted(
        (stray for stray in source.strays if _LAYOUT_FILE.fullmatch(stray.rpartition("/")[2])), key=len
    )
    if layouts:
        source.layout_file = source.path / layouts[0]
        source.strays.remove(layouts[0])
    if BAD_VIDEOS_FILE in source.strays:
        source.strays.remove(BAD_VIDEOS_FILE)
        lines = (source.path / BAD_VIDEOS_FILE).read_bytes().splitlines()
        clips = {os.path.splitext(entry.id)[0] for entry in found}
        videos = ((os.path.splitext(name)[0], name) for name in map(os.fsdecode, lines))
        source.bad_videos = [
            Entry(own, str(source.path / name), 0) for own, name in videos if own not in clips
        ]
    if not (archives := _archives(source, found)):
        source.clips = _place(source.path, found)
    elif len(archives) == 1 or all(map(agcn_labels, archives)):
        source.archives, source.strays = archives, []
    else:
        names = ", ".join(archive.name for archive in archives[:5])
        raise ValueError(f"{source.path}: it holds several data sets ({names}); give one of them")
    if not source.clips and not source.archives:
        usual = _usual_suffix(source.strays)
        hint = next(
            (f", only files such as {stray}" for stray in source.strays if usual and stray.endswith(usual)),
            "",
        )
        raise ValueError(f"{source.path}: it holds no clips{hint}; {unread_format(usual)}")


def _archives(source: Source, found: list[Entry]) -> list[Path]:
    """The archives in a folder that has no clips of its own."""
    if any("/" in entry.id or not entry.id.lower().endswith((".npy", ".npz")) for entry in found):
        return []
    arrays = [Path(entry.path) for entry in found]
    pickles = [
        source.path / stray
        for stray in source.strays
        if "/" not in stray and stray.lower().endswith(PICKLE_SUFFIXES)
    ]
    return list(filter(agcn_labels, arrays)) or list(filter(is_archive, arrays + pickles))


def _place(root: Path, found: list[Entry]) -> list[Entry]:
    """Read `[wrapper/][split/]class/.../clip` from the paths."""
    folders = {entry.id.rpartition("/")[0] for entry in found}
    parts = {
        folder: [name for name in folder.split("/") if name and not _NTU_FOLDER.fullmatch(name)]
        for folder in folders
    }
    nested = [names for names in parts.values() if names]
    while (
        len(tops := {names[0] for names in nested}) == 1 and min(map(len, nested)) > 1 and not _splits(tops)
    ):
        for names in nested:
            del names[0]
    parents = {names[0] for names in nested if len(names) > 1}
    splits = _splits(tops) if len(tops) > 1 or parents else {}
    if not splits and len(tops) > 1:
        with naming(root):
            splits = _unlike_splits(nested)
    class_level = 1 if splits else 0  # which of a path's folders names the class
    if not splits and (lone := {name for name in parents if _splits({name})}):
        other = min(tops - lone or tops)
        raise ValueError(
            f"{root}: {other}/ lies beside {min(lone)}/; move it into a split, or out of the folder"
        )

    has_classes = any(len(names) > class_level for names in nested)
    stems = Counter(os.path.splitext(entry.id)[0] for entry in found)
    entries = []
    for entry in found:
        names, stem = parts[entry.id.rpartition("/")[0]], os.path.splitext(entry.id)[0]
        split = splits.get(names[0]) if names else None
        label = names[class_level] if len(names) > class_level else None
        loose = has_classes and label is None
        entries.append(
            Entry(stem if stems[stem] == 1 else entry.id, entry.path, entry.size, split, label, loose)
        )
    return entries


def _splits(folders: set[str]) -> dict[str, str | None]:
    """The split of each folder, if they are splits: `train` alone, or `data_train` with `data_test`."""
    parsed = {folder: parse_split(folder) for folder in folders}
    splits, rests = ({parts[i] for parts in parsed.values()} for i in (0, 1))
    if None in splits or len(rests) != 1 or (len(splits) == 1 and rests != {""}):
        return {}
    return {folder: split for folder, (split, _) in parsed.items()}


def _unlike_splits(paths: list[list[str]]) -> dict[str, str | None]:
    """The split of each top folder, for names such as `train80` and `holdout_set`, if they are splits."""
    words = {
        names[0]: re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", names[0]).lower())
        for names in paths
    }
    roles = {
        top: next((role for role, known in _SPLIT_WORDS.items() if known & set(own)), None)
        for top, own in words.items()
    }
    train = next((top for top, role in roles.items() if role == "train"), None)
    if train is None:
        return {}
    evaluation = "val" if "test" in roles.values() else "test"
    splits = {top: evaluation if role == "eval" else role for top, role in roles.items()}
    if None not in splits.values() and len(set(splits.values())) == len(splits):
        return splits
    # A class can be called `weight_training`. A split starts with the word, or has a twin, and holds classes.
    classes = {top: {names[1] for names in paths if names[0] == top and len(names) > 1} for top in words}
    for other in sorted(words.keys() - {train}):
        alike = words[train][0] in _SPLIT_WORDS["train"] or set(words[train]) & set(words[other])
        if alike and classes[train] & classes[other] and words[train] not in (["train"], ["training"]):
            raise ValueError(
                f"{train}/ and {other}/ have the same folders, and could be splits or classes; "
                "name splits train, val and test"
            )
    return {}
