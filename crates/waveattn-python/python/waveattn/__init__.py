"""Flash attention for PyTorch on AMD Radeon GPUs, Hopper GPUs and the CPU.

Each name is imported when it is first used, so the `waveattn` command needs no PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._native import __version__

__all__ = [
    "__version__",
    "append",
    "attention",
    "dropped_tokens",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "last_kernel",
    "override_sdpa",
    "scaled_dot_product_attention",
]

if TYPE_CHECKING:
    from . import comfyui as comfyui
    from . import distributed as distributed
    from . import transformers as transformers
    from ._append import append
    from ._attention import attention
    from ._flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
    from ._launch import dropped_tokens, last_kernel
    from ._override import override_sdpa
    from ._sdpa import scaled_dot_product_attention

_SUBMODULES = ("comfyui", "distributed", "transformers")
_HOMES = {
    "append": "_append",
    "attention": "_attention",
    "dropped_tokens": "_launch",
    "flash_attn_func": "_flash",
    "flash_attn_varlen_func": "_flash",
    "flash_attn_with_kvcache": "_flash",
    "last_kernel": "_launch",
    "override_sdpa": "_override",
    "scaled_dot_product_attention": "_sdpa",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    # Not the submodules: `help` would import each one's framework.
    return __all__
