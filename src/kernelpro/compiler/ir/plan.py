"""A plan is every choice that the compiler makes for one candidate."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Schedule:
    """How one kernel is launched."""

    block_m: int  # of a program's tile
    block_n: int  # 0 if the kernel has no columns
    num_warps: int
    resident: bool = False  # the tile spans whole rows, however long, instead of `block_n` of them at a time
    held_steps: int = 0  # of a loop along the rows, whose columns stay in registers instead, and so are read once
    block_k: int = 0  # of a matmul's step along the sum
    num_stages: int = 0  # of its pipeline
    flat: bool = False  # a pointwise kernel ignores the rows and columns of its broadcasts
    tma: bool = False  # a matmul's operands come through Hopper's copy engine, where each tile is a box of memory
    patches: bool = False  # with `tma`, a convolution's tile is a rectangle of pixels, so that its input is such a box
    persistent_programs: int = 0  # at most so many, each looping over tiles; 0 for one program a tile
    peeled: bool = False  # blocks away from the edges of an odd size go unmasked
    paired: bool = False  # one program does both phases of a stride-2 transposed convolution along its width
    loops_over_phases: bool = False  # and it takes the other phases in turn, so that they share their loads
    strip: int = 0  # outputs that a thread takes in turn down an image, keeping the overlap of their windows
    shifted: bool = False  # the taps of a window along the contiguous dimension share aligned loads
    transposed_loads: bool = False  # a matmul's operands are loaded with their contiguous axis last, then transposed
    swapped: bool = False  # a matmul is done as its transpose, so that `block_m` counts its columns
    unpacked: bool = False  # packed weights and their scales are loaded once, and expanded in registers
    chained: bool = False  # of two matmuls that are added, one starts its accumulator at the other's result
    sliced: bool = False  # a matmul's epilogue takes half of the tile's columns at a time
    tma_stores: bool = False  # its results leave through the copy engine
    for_many_tokens: tuple[int, ...] = ()  # if the example has few: block_m, block_n, block_k, num_warps and num_stages


@dataclass(frozen=True)
class Structure:
    """The choices that decide which kernels there are. Matmuls, convolutions among them, go by op and sizes."""

    library: frozenset[str] = frozenset()  # matmuls left to cuBLAS or cuDNN
    repacked: frozenset[str] = frozenset()  # matmuls whose operands are packed if by default they are not, or back
    prologues: frozenset[str] = frozenset()  # matmuls that work their input out as they load it, or the reverse
    bare: frozenset[str] = frozenset()  # matmuls whose result is stored before any other op has it
    rewrites: bool = True  # apply exact algebraic rewrites
    chains: bool = True  # a matmul makes its left operand from other matmuls as it goes, as attention does
    chunks_from: int = 1 << 27  # elements of a wide matmul that is only reduced; from so many on it runs in chunks
    deep_epilogues: bool = True  # pooling and reductions go into a matmul's kernel, not only pointwise ops
    recomputes: bool = True  # a short convolution runs once for a norm's statistics, and again to apply it
    stacks_rows: bool = True  # a convolution with few output channels has several rows of the image in its columns
    programs_per_core: int = 4  # long reductions are split until the grid has this many
    cuda_graph: bool = False
    exact_matmuls: bool = False  # fp32 matmuls use no TF32, not even as tf32x3
    late_row_scales: bool = False  # a norm's scale follows the matmul, whose loop sums the norm's squares


@dataclass(frozen=True)
class Fusions:
    """What a backend can put in one kernel."""

    attention: bool = True
    scans: bool = True  # a loop over a sequence, with its state in registers
    sorts: bool = True  # a sort or a selection, where PyTorch would call a sorting kernel
    groups: bool = True  # of rows in a matmul
    chunks: bool = True  # the host loops over chunks of rows
    deep_epilogues: bool = True
    reductions_in_windows: bool = True
    horizontal: bool = True  # independent pointwise kernels of different shapes
    vector_matmuls: bool = True  # one token meets its quantised weights on the tensor cores, and not in a reduction


@dataclass(frozen=True)
class Plan:
    structure: Structure = Structure()
    schedules: dict[str, Schedule] = field(default_factory=dict)  # by kernel key; others get their first schedule
