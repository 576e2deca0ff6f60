"""DistributedDataParallel with shared norms, and DataParallel."""

import copy
import gc
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # before any group exists; astm_fast/distributed.py says why
from torch import nn

from astm_fast import use_backend
from astm_fast.nn import synchronize_norms
from tests.models import tiny

CLIPS = 4
SHARES = (slice(0, 1), slice(1, CLIPS))
SETTINGS = [(name, backend) for name in ("astmnet", "mb-agcn") for backend in ("reference", "cpu")]


def one_process(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=len(SHARES))
    check_share(SHARES[rank])
    gc.collect()
    dist.destroy_process_group()
    (folder / f"done{rank}").touch()


def check_share(share):
    """Each process takes its uneven share of the batch, and checks that it ends where one process would."""
    for name, backend in SETTINGS:
        model = tiny.tiny_model(name)
        x, labels = tiny.smooth_clips(name, model), torch.arange(CLIPS)
        with use_backend(backend):
            expected = tiny.outcome(copy.deepcopy(model), x)
            expected["logits"]["logits"] = expected["logits"]["logits"][share]
            for wrap in (synchronize_norms, nn.SyncBatchNorm.convert_sync_batchnorm):
                own = wrap(copy.deepcopy(model))
                # DDP refuses SyncBatchNorm on a CPU, so there the gradients are averaged by hand.
                parallel = nn.parallel.DistributedDataParallel(own) if wrap is synchronize_norms else own

                def forward(x, parallel=parallel):
                    logits = parallel(x)
                    logits.register_hook(lambda grad: grad * len(SHARES) * len(x) / CLIPS)
                    return logits

                got = tiny.outcome(own, x[share], forward, labels[share])
                for gradient in got["gradients"].values() if parallel is own else ():
                    dist.all_reduce(gradient.div_(len(SHARES)))
                tiny.assert_close(got, expected)


def test_two_processes_equal_one(tmp_path):
    torch.multiprocessing.spawn(one_process, (tmp_path,), nprocs=len(SHARES))
    assert len(list(tmp_path.glob("done*"))) == len(SHARES)


def replica(module):
    """What DataParallel runs on each device: a shallow copy whose weights are plain tensors."""
    copied = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(copied, name, replica(child))
    for name, parameter in module._parameters.items():
        copied.__dict__[name] = None if parameter is None else parameter.clone()
    return copied


def test_a_replica_passes_its_gradients_to_the_original(on_kernels):
    model = tiny.tiny_model()
    x, expected = tiny.tiny_clips(model), copy.deepcopy(model)
    tiny.assert_close(tiny.outcome(model, x, replica(model)), tiny.outcome(expected, x))
    bodies = torch.randn(2, 5, 7, 8)
    torch.testing.assert_close(replica(model.blocks[1])(bodies), model.blocks[1](bodies))


@pytest.mark.gpu
def test_data_parallel():
    model = tiny.tiny_model().eval()
    x = tiny.smooth_clips("astmnet", model)
    plain, exact = tiny.baseline("astmnet", model), tiny.exact_outcome("astmnet", model, x)
    with use_backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got = tiny.outcome(model.cuda(), x.cuda(), nn.DataParallel(model, [0, torch.cuda.device_count() - 1]))
    tiny.assert_close(tiny.as_baseline(got, plain), exact, 1e-3)
