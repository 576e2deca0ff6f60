"""The models. Each takes `(N, C, T, V, M)` and returns logits `(N, num_class)`."""

from astm_fast.models.agcn import AGCN
from astm_fast.models.astmnet import STGCN, ASTMNet
from astm_fast.models.catalogue import DEFAULT_MODEL, PRESETS, count_flops
from astm_fast.models.ctrgcn import CTRGCN
from astm_fast.models.frozen import freeze
from astm_fast.models.high_order import EMSAGCN, MBAGCN
from astm_fast.models.network import Model
from astm_fast.models.pose_rocket import PoseRocket
from astm_fast.models.pose_tcn import PoseTCN
from astm_fast.models.registry import create_model, list_models, register_model
from astm_fast.models.stgcnpp import STGCNpp

__all__ = [
    "AGCN",
    "CTRGCN",
    "DEFAULT_MODEL",
    "EMSAGCN",
    "MBAGCN",
    "PRESETS",
    "STGCN",
    "ASTMNet",
    "Model",
    "PoseRocket",
    "PoseTCN",
    "STGCNpp",
    "count_flops",
    "create_model",
    "freeze",
    "list_models",
    "register_model",
]
