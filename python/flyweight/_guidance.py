"""Running FLUX without its guidance embedding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from flyweight._slots import components_of


class _WithoutGuidance(nn.Module):
    """Stands in for diffusers' combined embedding, with the same children under the same names.

    A hook would be simpler, but a compiled model does not notice hooks that come later.
    """

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.__dict__["_modules"] = embedding._modules

    def forward(self, timestep: Tensor, *others: Tensor | None, **named: Tensor | None) -> Tensor:
        pooled = named["pooled_projection"] if "pooled_projection" in named else others[-1]
        assert pooled is not None
        layers: Any = self
        time = layers.timestep_embedder(layers.time_proj(timestep).to(pooled.dtype))
        conditioning: Tensor = time + layers.text_embedder(pooled)
        return conditioning


def _bypass(module: nn.Module, restore: ExitStack) -> None:
    # Black Forest Labs' and ComfyUI's models have a switch.
    settings = getattr(module, "params", None)
    if "guidance_in" in module._modules and getattr(settings, "guidance_embed", False):
        restore.callback(setattr, settings, "guidance_embed", True)
        settings.guidance_embed = False  # type: ignore[union-attr]
    for name, child in module.named_children():
        if isinstance(child, _WithoutGuidance) or child._modules.get("guidance_embedder") is None:
            continue
        if set(child._modules) != {
            "time_proj",
            "timestep_embedder",
            "guidance_embedder",
            "text_embedder",
        }:
            raise ValueError(
                f"{name} ({type(child).__name__}) has a guidance embedder that is not FLUX.1's, "
                "and Flyweight does not know how to bypass it."
            )
        restore.callback(setattr, module, name, child)
        setattr(module, name, _WithoutGuidance(child))


@contextmanager
def bypass_guidance(model: Any) -> Iterator[None]:
    """In this scope FLUX is conditioned on the timestep and pooled text alone.

    That is not the same as guidance 0. Scopes nest, and a model without guidance is left alone.
    """
    with ExitStack() as restore:
        for component in components_of(model).values():
            for module in list(component.modules()):
                _bypass(module, restore)
        yield
