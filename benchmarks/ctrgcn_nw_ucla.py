"""Our CTRGCN at full size, by its authors' recipe for NW-UCLA, in an ordinary PyTorch loop.

    python -m benchmarks.ctrgcn_nw_ucla DATA/nw_ucla [--streams joint bone] [--bf16]

A stream goes on from its last epoch in WORK. Once it has finished, its logits are kept in RESULTS, and it is
not trained again. The script ends with a table of the streams that RESULTS holds; `--streams` with no name
prints only that. `--time-steps` compares a training step with the plain PyTorch baseline's.
"""

import argparse
import io
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from astm_fast.data import ClipStore, load_clips
from astm_fast.files import write_atomically
from astm_fast.layouts import get_layout
from astm_fast.models import CTRGCN
from benchmarks.baseline import baseline_of
from benchmarks.measuring import interleaved

# The authors' recipe.
STREAMS = {"joint": 0.6, "bone": 0.6, "joint_motion": 0.4, "bone_motion": 0.4}
EPOCHS, WARMUP_EPOCHS, DROP_EPOCH, PASSES, BATCH_SIZE = 65, 5, 50, 5, 16
SGD = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-4}
FRAMES, MOST_DEGREES, CENTRE_JOINT = 52, 60, 1
LAYOUT = get_layout("kinect20")

Result = dict[str, Any]


def model_input(clips: Sequence[np.ndarray], stream: str, rng: np.random.Generator | None) -> Tensor:
    """From clips (T, V, 3) to (N, 3, FRAMES, V, 1). With `rng` they are turned, and their frames drawn."""
    batch = []
    for points in clips:
        points = points - points[0, CENTRE_JOINT]
        if rng is None:
            frames = np.linspace(0, len(points) - 1, FRAMES).astype(int)
        else:
            degrees = rng.integers(-MOST_DEGREES, MOST_DEGREES, 2, endpoint=True)
            points = points @ Rotation.from_euler("yx", degrees, degrees=True).as_matrix().T
            frames = np.sort(rng.integers(len(points), size=FRAMES))
        low, high = points.min((0, 1)), points.max((0, 1))
        batch.append((2 * (points - low) / (high - low) - 1)[frames])
    x = np.stack(batch)
    if stream.startswith("bone"):
        x = x - x[:, :, list(LAYOUT.parents)]
    if stream.endswith("motion"):
        x = np.diff(x, axis=1, append=x[:, -1:])
    return torch.from_numpy(x).float().permute(0, 3, 1, 2)[..., None]


def new_model(classes: int) -> CTRGCN:
    return CTRGCN(num_class=classes, num_person=1, graph=LAYOUT)


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, bf16: bool) -> Callable[..., Tensor]:
    def step(x: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            loss = F.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def setup_of(options: argparse.Namespace) -> Result:
    return {"seed": options.seed, "bf16": options.bf16, "device": torch.device(options.device).type}


def require_same_setup(result: Result, path: Path, options: argparse.Namespace, flag: str) -> None:
    if (began := {key: result[key] for key in setup_of(options)}) != setup_of(options):
        raise SystemExit(f"{path} began with {began}; pass the same, or choose another {flag}")


def train_stream(store: ClipStore, stream: str, options: argparse.Namespace) -> Result:
    """Every epoch's top-1 on the test split, and the logits of the best epoch and of the last."""
    clips = [
        np.nan_to_num(store[i].points[0]) for i in range(len(store))
    ]  # missing joints are 0 in the files
    labels = torch.tensor(store.labels).long()
    device, test = torch.device(options.device), store.splits["test"]
    test_input = model_input([clips[i] for i in test], stream, None).to(device)
    torch.manual_seed(options.seed)
    model = new_model(len(store.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), **SGD, fused=True)
    step = stepper(model, optimizer, options.bf16)

    result: Result = {**setup_of(options), "seconds": 0.0, "cpu_seconds": 0.0, "top1": []}
    path = options.work / f"{stream}.pt"
    if path.exists():
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        result = saved["result"]
        require_same_setup(result, path, options, "--work")

    for epoch in range(len(result["top1"]), EPOCHS):
        wall, cpu, rng = (
            time.perf_counter(),
            time.process_time(),
            np.random.default_rng([options.seed, epoch]),
        )
        share = min((epoch + 1) / WARMUP_EPOCHS, 1) * (0.1 if epoch >= DROP_EPOCH else 1)
        optimizer.param_groups[0]["lr"] = SGD["lr"] * share
        order, losses = rng.permutation(store.splits["train"].repeat(PASSES)), []
        model.train()
        for batch in order[: len(order) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE):
            x = model_input([clips[i] for i in batch], stream, rng)
            losses.append(step(x.to(device), labels[batch].to(device)))
        with torch.no_grad():
            logits = torch.cat([model.eval()(x) for x in test_input.split(64)]).cpu()
        top1 = (logits.argmax(1) == labels[test]).double().mean().item()
        result["last"] = logits.double().round(decimals=2).tolist()
        if top1 > max(result["top1"], default=-1):
            result["best"] = result["last"]
        result["top1"].append(top1)
        result["seconds"] += time.perf_counter() - wall
        result["cpu_seconds"] += time.process_time() - cpu
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "result": result}
        torch.save(state, content := io.BytesIO())
        write_atomically(path, content.getvalue())
        loss = torch.stack(losses).mean()
        print(f"{stream}, epoch {epoch + 1}: loss {loss:.3f}, top-1 {top1:.1%}", flush=True)
    return result


def table(store: ClipStore, results: dict[str, Result]) -> str:
    """The best epoch is the authors' protocol. It is chosen on the test split, so it flatters."""
    train, test = store.splits["train"], store.splits["test"]
    labels, is_new = store.labels[test], ~np.isin(store.digests[test], store.digests[train])
    lines = ["| stream | best epoch | without duplicates | last epoch | without duplicates | CPU minutes |"]
    lines.append("|---|--:|--:|--:|--:|--:|")
    for streams in [[name] for name in results] + [list(results)] * (len(results) > 1):
        cells = [" + ".join(streams)]
        for epoch in ("best", "last"):
            right = (
                sum(STREAMS[name] * np.array(results[name][epoch]) for name in streams).argmax(1) == labels
            )
            cells += [f"{100 * right.mean():.1f}", f"{100 * right[is_new].mean():.1f}"]
        cells.append(f"{sum(results[name]['cpu_seconds'] for name in streams) / 60:.0f}")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def time_steps(store: ClipStore, bf16: bool) -> None:
    """On the CPU, from the same weights and the same batch."""
    batch = store.splits["train"][:BATCH_SIZE]
    x = model_input([store[i].points[0] for i in batch], "joint", None)
    labels, ours = torch.tensor(store.labels[batch]).long(), new_model(len(store.classes))
    baseline = baseline_of("ctrgcn", ours.layout, ours.config).load(ours.state_dict())
    torch.testing.assert_close(ours(x), baseline(x), rtol=1e-3, atol=1e-3)
    steps = {
        name: stepper(model, torch.optim.SGD(model.parameters(), **SGD | {"lr": 1e-3}, fused=True), bf16)
        for name, model in {"ours": ours, "baseline": baseline}.items()
    }
    runs = {name: lambda step=step: step(x, labels) for name, step in steps.items()}
    for name, seconds in interleaved(runs, rounds=3, turn=1).items():
        print(f"{name}: {1e3 * statistics.median(seconds):.0f} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--streams", nargs="*", choices=list(STREAMS), default=list(STREAMS))
    parser.add_argument("--bf16", action="store_true", help="train under autocast; scoring is in float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("runs/ctrgcn_nw_ucla"))
    parser.add_argument(
        "--results", type=Path, default=Path(__file__).with_name("results") / "ctrgcn_nw_ucla"
    )
    parser.add_argument("--time-steps", action="store_true")
    options = parser.parse_args()
    store = load_clips(options.data)
    if options.time_steps:
        return time_steps(store, options.bf16)
    paths = {stream: options.results / f"{stream}.json" for stream in STREAMS}
    for stream in options.streams:
        if paths[stream].exists():
            require_same_setup(json.loads(paths[stream].read_text()), paths[stream], options, "--results")
        else:
            for folder in (options.work, options.results):
                folder.mkdir(parents=True, exist_ok=True)
            result = train_stream(store, stream, options)
            write_atomically(paths[stream], (json.dumps(result, separators=(",", ":")) + "\n").encode())
    print(table(store, {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}))


if __name__ == "__main__":
    main()
