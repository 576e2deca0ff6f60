"""`astm-fast check`."""

from typing import Annotated

import typer
from typer import Option


def check(
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N. Default: the GPU if there is one.")
    ] = None,
) -> None:
    """Compare every kernel with the float64 reference on this machine."""
    import torch

    from astm_fast.backends import kernels_of, why_not, with_products_in
    from astm_fast.devices import choose_device
    from astm_fast.ops.check import check_kernels
    from astm_fast.ops.high_order_features import check_features

    place = choose_device(device)
    backend = kernels_of(place)
    dtypes = (torch.bfloat16, torch.float16, torch.float32) if backend == "triton" else (torch.float32,)
    if reason := why_not(backend, place, dtypes[0]):
        raise ValueError(f"there are no kernels to check on {place}: {reason}")
    where = torch.cuda.get_device_name(place) if backend == "triton" else "the CPU"
    typer.echo(f"Relative errors against float64, on {where}")
    typer.echo(f"{'op':25}{'pass':11}{'dtype':10}{'kernels':>9}{'PyTorch':>9}")
    checks = [(dtype, check_kernels(backend, place, dtype)) for dtype in dtypes]
    if (rounding := with_products_in(backend, torch.bfloat16)) != backend:
        checks.append((torch.bfloat16, check_kernels(rounding, place, torch.bfloat16)))
    failures = 0
    for dtype, results in [*checks, (torch.float32, check_features(place))]:
        for op, part, error, pytorch_error, passed in results:
            failures += not passed
            name = str(dtype).removeprefix("torch.")
            typer.echo(
                f"{op:25}{part:11}{name:10}{error:9.1e}{pytorch_error:9.1e}  {'ok' if passed else 'FAILED'}"
            )
    typer.echo(f"{failures} failed" if failures else "All passed")
    raise typer.Exit(int(failures > 0))
