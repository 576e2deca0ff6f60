"""What a training step costs a GPU and its host, as far as that can be told without a GPU.

    python -m benchmarks.gpu_costs

Traffic counts each tensor of each launch once, as if no cache lasted from one launch to the next. The host's
time is that of an eager step with Triton's launcher stubbed, on a model and a batch so narrow that PyTorch's
own arithmetic, which a GPU would do, hardly counts.
"""

import argparse
import collections
import statistics
import time

import torch
import torch.nn.functional as F

from astm_fast import create_model
from astm_fast.kernels.interface import tensors_of
from astm_fast.kernels.launch import Launch
from astm_fast.models.astmnet import PAPER_WIDTHS
from benchmarks.gpu_calls import WORKLOADS, Call, record
from benchmarks.gpu_stub import Driver, stubbed, targeting
from benchmarks.results import hardware, versions

# The two kernels of the branches' backward pass each have half of the channels of these arguments.
_HALVED = {"_pool_backward": ("target", "dz"), "_branch_convs_backward": ("target", "dz")}


def bytes_moved(launch: Launch) -> int:
    halved = _HALVED.get(launch.kernel.__name__, ())
    sizes = {
        id(tensor): tensor.nbytes // 2 if name in halved else tensor.nbytes
        for name, arg in zip(launch.kernel.arg_names, launch.args, strict=False)
        for tensor in tensors_of(arg)
    }
    return sum(sizes.values())


def print_traffic(calls: list[Call]) -> None:
    groups = collections.defaultdict(list)
    for call in calls:
        for launch in call.plan().launches:
            groups[call.name, launch.kernel.__name__].append(bytes_moved(launch))
    print(f"{'primitive':28}{'kernel':28}{'launches':>9}{'MB':>7}")
    for (primitive, kernel), sizes in sorted(groups.items(), key=lambda item: -sum(item[1])):
        print(f"{primitive:28}{kernel:28}{len(sizes):9}{sum(sizes) / 1e6:7.0f}")
    sizes = [size for group in groups.values() for size in group]
    print(f"{'all':56}{len(sizes):9}{sum(sizes) / 1e6:7.0f}")


def host_milliseconds(steps: int) -> tuple[list[float], int]:
    """The time of each step, with forward, backward and fused SGD, and the launches of one."""
    launches = list[None]()
    model = create_model("astmnet", widths=[width // 8 for width in PAPER_WIDTHS])
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, nesterov=True, fused=True)
    x, labels, times = torch.randn(2, 3, 4, 25, 2), torch.arange(2), []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # nothing writes the kernels' outputs
    with stubbed(Driver(90, lambda *args: launches.append(None))):
        for _ in range(steps + 2):
            launches.clear()
            start = time.perf_counter()
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            times.append(1e3 * (time.perf_counter() - start))
    return times[2:], len(launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300, help="over which the host's time is taken")
    steps = parser.parse_args().steps
    print(f"ASTM-Net paper, batch 32, two people, bfloat16; {hardware('cpu')}; {versions('triton')}")
    with targeting(Driver(90)):
        print_traffic(record(WORKLOADS["train"], "meta"))
    times, launches = host_milliseconds(steps)
    print(f"host: median {statistics.median(times):.1f} ms, least {min(times):.1f} ms, {launches} launches")


if __name__ == "__main__":
    main()
