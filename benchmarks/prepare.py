"""Time and memory of `astm-fast prepare`, on generated NTU files and on a large CTR-GCN archive (Linux).

    python -m benchmarks.prepare [--clips 5000 50000] [--npz-gb 10] [--scratch FOLDER]

Times are of the whole command, start-up included. Memory is the peak of anonymous resident memory, summed
over the command and its workers. The NTU folders are hard links to a few hundred distinct files, so both
readers find them in the page cache. The defaults need about 16 GB of scratch space.
"""

import argparse
import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np

from astm_fast.data import ClipStore

DISTINCT = 200
MEAN_FRAMES, TWO_PEOPLE = 85, 0.18  # about NTU-60's
NPZ_FRAMES = 300


def random_people(rng: np.random.Generator) -> np.ndarray:
    """(M, T, 25, 3) in metres; the first person moves most."""
    people, frames = 1 + (rng.random() < TWO_PEOPLE), rng.integers(MEAN_FRAMES - 45, MEAN_FRAMES + 46)
    steps = rng.normal(0, 0.01, (people, frames, 25, 3)) / np.arange(1, people + 1)[:, None, None, None]
    # Far taller than wide, or the reader would take one of two for furniture.
    poses = rng.normal((0, 0, 3), (0.1, 0.6, 0.1), (people, 1, 25, 3))
    return (poses + steps.cumsum(axis=1)).astype(np.float32)


def skeleton_text(people: np.ndarray, rng: np.random.Generator) -> bytes:
    """As NTU's files have it: seven significant digits and CRLF."""
    lines = [str(people.shape[1])]
    for bodies in people.swapaxes(0, 1):
        lines.append(str(len(bodies)))
        for i, body in enumerate(bodies):
            lines += [f"{72057594037931101 + i} 0 1 1 1 1 0 0.02764709 0.05745083 2", "25"]
            rows = np.hstack([body, rng.uniform(100, 1000, (25, 4)), rng.uniform(-1, 1, (25, 4))])
            lines += [("%.7G " * 11 + "2") % tuple(row) for row in rows.tolist()]
    return "\r\n".join([*lines, ""]).encode()


def plain_reader(path: Path) -> np.ndarray:
    """Line by line, converting only x, y and z, and checking nothing."""
    bodies: dict[str, list[list[list[float]]]] = {}
    with path.open() as file:
        for _ in range(int(file.readline())):
            for _ in range(int(file.readline())):
                body, joints = file.readline().split()[0], []
                for _ in range(int(file.readline())):
                    fields = file.readline().split()
                    joints.append([float(fields[0]), float(fields[1]), float(fields[2])])
                bodies.setdefault(body, []).append(joints)
    return np.array(list(bodies.values()), np.float32)


def anonymous_megabytes(pid: int) -> float:
    with contextlib.suppress(OSError, IndexError):  # the process has just ended
        own = int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024e-6
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return own + sum(anonymous_megabytes(int(child)) for child in children)
    return 0.0


def run_prepare(source: Path, out: Path) -> tuple[float, float, ClipStore]:
    """Seconds, peak megabytes and the store."""
    command = [sys.executable, "-m", "astm_fast", "prepare", str(source), "--out", str(out)]
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_megabytes(process.pid))
            time.sleep(0.02)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit("prepare failed")
    return seconds, peak, ClipStore.open(out)


def ntu_folder(originals: list[Path], clips: int, scratch: Path) -> None:
    source = scratch / "ntu"
    source.mkdir()
    names = itertools.product(range(1, 1000), range(1, 4), range(1, 41), range(1, 61))
    for original, name in itertools.islice(zip(itertools.cycle(originals), names, strict=False), clips):
        os.link(original, source / "S{:03}C{:03}P{:03}R001A{:03}.skeleton".format(*name))
    seconds, peak, store = run_prepare(source, scratch / "store")

    sample = range(0, clips, max(clips // 500, 1) | 1)
    start = time.perf_counter()
    plain = [plain_reader(source / f"{store.ids[i]}.skeleton") for i in sample]
    plain_rate = len(sample) / (time.perf_counter() - start)
    assert len(store) == clips
    for i, expected in zip(sample, plain, strict=True):
        np.testing.assert_array_equal(store[i].points, expected)
    print(
        f"NTU, {clips:,} clips: {seconds:.1f} s, {clips / seconds:,.0f} clips/s, {peak:.0f} MB; "
        f"the plain reader {plain_rate:.0f} clips/s, so {clips / seconds / plain_rate:.1f}x"
    )


def npz_archive(distinct: list[np.ndarray], gigabytes: float, scratch: Path) -> None:
    padded = np.zeros((len(distinct), NPZ_FRAMES, 2, 25, 3), np.float32)
    for row, people in zip(padded, distinct, strict=True):
        row[: people.shape[1], : len(people)] = people.swapaxes(0, 1)
    repeats = max(round(gigabytes * 1e9 / padded.nbytes), 1)
    clips, source = repeats * len(padded), scratch / "ntu.npz"
    with zipfile.ZipFile(source, "w") as archive:
        with archive.open("x_train.npy", "w", force_zip64=True) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (clips, NPZ_FRAMES, 150)}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(repeats):
                file.write(padded.tobytes())
        with archive.open("y_train.npy", "w") as file:
            np.save(file, np.eye(60)[np.arange(clips) % 60])
    seconds, peak, store = run_prepare(source, scratch / "store")
    assert len(store) == clips
    for i in range(0, clips, 97):
        np.testing.assert_array_equal(store[i].points, distinct[i % len(distinct)])
    print(f".npz, {source.stat().st_size / 1e9:.1f} GB, {clips:,} clips: {seconds:.1f} s, {peak:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clips", type=int, nargs="*", default=[5000, 50000], help="sizes of NTU folders")
    parser.add_argument("--npz-gb", type=float, default=10, help="size of the archive; 0 leaves it out")
    parser.add_argument("--scratch", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()

    print(f"{len(os.sched_getaffinity(0))} cores, Python {sys.version.split()[0]}, NumPy {np.__version__}")
    rng = np.random.default_rng(0)
    distinct = [random_people(rng) for _ in range(DISTINCT)]
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as root:
        originals = [Path(root, f"{i}.txt") for i in range(DISTINCT if arguments.clips else 0)]
        for original, people in zip(originals, distinct, strict=False):
            original.write_bytes(skeleton_text(people, rng))
        for clips in arguments.clips:
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                ntu_folder(originals, clips, Path(scratch))
        if arguments.npz_gb:
            npz_archive(distinct, arguments.npz_gb, Path(root))


if __name__ == "__main__":
    main()
