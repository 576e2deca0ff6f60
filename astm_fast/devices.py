"""Which device a command runs on."""

import os

import torch


def choose_device(name: str | torch.device | None = None, precision: str = "fp32") -> torch.device:
    """`auto` or None is the GPU when there is one, but for int8. Under torchrun a process takes its own."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() and precision != "int8" else "cpu"
    kind, _, number = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise ValueError(f"unknown device {name!r}; expected auto, cpu, cuda or cuda:N")
    if kind == "cpu":
        return torch.device("cpu")
    if precision == "int8":
        raise ValueError(f"int8 runs on the CPU only, not on {name}")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no device cuda:{index}; PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)
