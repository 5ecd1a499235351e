from collections.abc import Mapping, Sequence
from typing import TypeAlias

__version__: str
ARGUMENTS: list[tuple[str, str]]
APPEND_ARGUMENTS: list[tuple[str, str]]

_Described: TypeAlias = tuple[str, Sequence[int], Sequence[int]]
_Located: TypeAlias = tuple[int, _Described]

class Device:
    def __init__(self, name: str, threads: int) -> None: ...
    def merge(
        self,
        stream: int,
        parts: Sequence[tuple[_Located, _Located]],
        merged: tuple[_Located, _Located],
    ) -> None: ...
    def append(
        self, stream: int, tensors: Mapping[str, _Located], options: Sequence[tuple[str, object]]
    ) -> None: ...

class Plan:
    out_shape: list[int]
    lse_shape: list[int]
    workspace_bytes: int
    def __init__(
        self,
        device: Device,
        tensors: Sequence[tuple[str, _Described]],
        options: Sequence[tuple[str, object]],
    ) -> None: ...
    def launch(
        self,
        stream: int,
        addresses: Sequence[int],
        out: int,
        out_strides: Sequence[int],
        lse: int,
        workspace: int,
    ) -> str: ...
