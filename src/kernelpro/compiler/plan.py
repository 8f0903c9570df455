"""A plan is every choice that the compiler makes for one candidate."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Schedule:
    """How one kernel is launched."""

    rows: int  # of a program's tile
    cols: int  # 0 if the kernel has no columns
    warps: int
    resident: bool = False  # the tile spans whole rows, however long, instead of `cols` of them at a time
    depth: int = 0  # of a matrix product's step along the sum
    stages: int = 0  # of its pipeline
    flat: bool = False  # a pointwise kernel ignores the rows and columns of its broadcasts
    tma: bool = False  # a product's operands come through Hopper's copy engine where they are plain matrices
    programs: int = 0  # at most so many, each looping over tiles; 0 for one program a tile
    peeled: bool = False  # blocks away from the edges of an odd size go unmasked
    paired: bool = False  # one program does both phases of a stride-2 transposed convolution along its width
    turns: bool = False  # a product's operands are loaded with their contiguous axis last, then transposed


@dataclass(frozen=True)
class Structure:
    """The choices that decide which kernels there are. Products (matmuls and convolutions) go by kind and sizes."""

    library: frozenset[str] = frozenset()  # products left to cuBLAS or cuDNN
    repacked: frozenset[str] = frozenset()  # products whose operands are packed if by default they are not, or back
    rewrites: bool = True  # apply exact algebraic rewrites
    deep_epilogues: bool = True  # pooling and reductions go into a product's kernel, not only pointwise ops
    programs_per_core: int = 4  # long reductions are split until the grid has this many
    cuda_graph: bool = False
    exact_products: bool = False  # fp32 products use no TF32, not even as tf32x3
    triton: bool = True  # False for CUDA C++, which has no fused attention and no row reduction inside a window


@dataclass(frozen=True)
class Plan:
    structure: Structure = Structure()
    schedules: dict[str, Schedule] = field(default_factory=dict)  # by kernel key; others get their first schedule
