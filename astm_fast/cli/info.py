"""`astm-fast info`."""

import platform
from importlib import metadata

import typer

from astm_fast import __version__


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def info() -> None:
    """Show what is built, and what will run on each device."""
    import torch

    from astm_fast.backends import cpu, cpu_bf16, kernels_of, requested_backend, why_not
    from astm_fast.backends.cpu_variants import unavailable_variants
    from astm_fast.bindings import extensions

    def verdict(device: torch.device, dtype: torch.dtype) -> str:
        name = requested_backend() or kernels_of(device)
        if reason := why_not(name, device, dtype):
            return f"{'an error' if requested_backend() else 'reference'}, because {reason}"
        return (
            f"cpu kernels ({cpu.active_isa()}, {torch.get_num_threads()} threads)" if name == "cpu" else name
        )

    bfloat16 = (
        "yes" if cpu_bf16.is_faster_than_float32() else "on request only: it may be slower than float32"
    )
    rows = {
        "astm-fast": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "triton": _version("triton"),
        "CPU extension": extensions.why_not("_cpu") or f"built; runs {', '.join(cpu.supported_isas())}",
        **{f"  {name}": reason for name, reason in unavailable_variants().items()},
        "CUDA extension": extensions.why_not("_cuda") or "built",
        "back end": requested_backend() or "automatic",
        "on the CPU": verdict(torch.device("cpu"), torch.float32),
        "CPU bfloat16": bfloat16
        if cpu.has_bfloat16()
        else "no (it takes AVX512-BF16): products stay in float32",
        "CPU int8": "by a dot product"
        if cpu.has_dot_product()
        else "without a dot product, so it gains less",
    }
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        rows[f"on {device}"] = f"{torch.cuda.get_device_name(device)}: {verdict(device, torch.bfloat16)}"
    if not torch.cuda.is_available():
        rows["on a GPU"] = "PyTorch finds no CUDA device"
    for name, value in rows.items():
        typer.echo(f"{name:16}{value}")
