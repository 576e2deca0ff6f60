"""Building one untrained member from the settings and the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from astm_fast.bindings.streams import stream_channels
from astm_fast.checkpoint import Member
from astm_fast.models.registry import DataShape, ModelSpec, as_stored, get_model_spec
from astm_fast.training.settings import Settings

_EXAMPLE_CLIPS = 3

# Swaps the head of a new model for another.
SetHead = Callable[[nn.Module], None]


def build_member(
    name: str, streams: str, settings: Settings, data: DataShape, seed: int, set_head: SetHead | None
) -> Member:
    """The model of `settings` on `streams`, with weights drawn from `seed`, those of its head too."""
    chosen = get_model_spec(settings.model)
    spec = get_model_spec(chosen.member_model)
    given = settings.model_arguments()
    from_data = spec.data_arguments(data, streams)
    if fixed := sorted(given.keys() & {"graph", *from_data}):
        raise ValueError(f"model_args cannot set {fixed[0]}, which follows from the data and other settings")
    arguments = as_stored(chosen.preset_arguments(settings.preset) | given) | from_data
    if missing := spec.missing_arguments(arguments):
        raise ValueError(
            f"{chosen.name} needs {missing[0]}; give it with --set model_args.{missing[0]}=VALUE"
        )

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = spec.build(arguments)
        except TypeError as error:
            if foreign := [key for key in given if f"unexpected keyword argument {key!r}" in str(error)]:
                raise ValueError(f"the setting {foreign[0]} does not apply to {chosen.name}") from None
            raise
        if not spec.built_in:
            channels = stream_channels(streams, data.dims, data.scored)
            example = torch.randn(
                _EXAMPLE_CLIPS, channels, data.frames, data.layout.num_joints, data.num_person
            )
            _check_model(spec, model, arguments, example, data)
        if set_head:
            set_head(model)
    return Member(name, streams, architecture=spec.name, arguments=arguments, model=model)


@torch.no_grad()
def _check_model(
    spec: ModelSpec, model: nn.Module, arguments: dict[str, Any], x: Tensor, data: DataShape
) -> None:
    """Refuse, before it has trained, a model that gives no logits or that a checkpoint could not restore."""
    classes = data.num_class
    if model.eval() is not model:
        raise ValueError(f"{spec.name} overrides train(), which must return self")
    logits = model(x.clone())  # this also gives lazy layers their sizes
    if not isinstance(logits, Tensor) or logits.shape != (len(x), classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise ValueError(
            f"{spec.name} must turn clips (N, C, T, V, M) = {tuple(x.shape)} into logits "
            f"{(len(x), classes)}, not into {found}"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{spec.name} has no parameters to train")
    if odd := [key for key, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        raise ValueError(f"{spec.name} has {odd[0]} in its state_dict, and a checkpoint holds only tensors")
    restored = spec.rebuild(as_stored(spec.stored_arguments(model, arguments)), data.layout)
    restored.load_state_dict(model.state_dict())
    if not torch.allclose(restored.eval()(x.clone()), logits, rtol=1e-3, atol=1e-5, equal_nan=True):
        raise ValueError(
            f"{spec.name} gives other logits when it is built again from its state_dict, so it could not be "
            "saved. Keep its layers in an nn.ModuleList and its random tensors in buffers, and let it "
            "draw nothing in eval mode"
        )
