"""Building a model without its weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary


@contextmanager
def empty() -> Iterator[None]:
    """Modules built in this scope, by this thread, have parameters without memory or values.

    Buffers are real, because no file holds tables such as rotary angles. `load` fills the rest.
    """
    thread = threading.get_ident()
    placeholders = WeakIdKeyDictionary()  # so that a parameter registered twice stays tied

    def to_placeholder(
        module: nn.Module, name: str, parameter: nn.Parameter
    ) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        if parameter not in placeholders:
            placeholders[parameter] = nn.Parameter(
                parameter.detach().to("meta"), parameter.requires_grad
            )
        placeholder: nn.Parameter = placeholders[parameter]
        return placeholder

    with register_module_parameter_registration_hook(to_placeholder):  # type: ignore[arg-type]
        yield
