"""ATen's CUDA kernels, as its CPU kernels over the same memory."""

import warnings
from contextlib import contextmanager, nullcontext

import torch

from stand_in_gpu import card, graphs

aten = torch.ops.aten
# These only allocate, describe or copy memory, which the stand-in runtime can do.
NATIVE = {
    *("empty", "empty_strided", "set_", "resize_", "record_stream", "is_set_to", "is_pinned", "_pin_memory"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "_efficientzerotensor"),
    *("_local_scalar_dense", "_fused_sdp_choice"),
}
BEFORE_DISPATCH = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}  # they pick a backend themselves
MIXES_DEVICES = {"copy_", "index", "_index_put_impl_", "index_put_"}
CACHE_FLUSH_BYTES = 50 << 20  # a timer zeroes a buffer of this size or more before every call, and never reads it
PEAK_MATMUL_SIZE = 4096**3  # one so large only measures the peak rate, and would take a CPU minutes
ON_CPU = {
    "cudnn_batch_norm": lambda *args: (*aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8, device="cpu")),
    "cudnn_batch_norm_backward": lambda x, grad, *rest: aten.native_batch_norm_backward(
        grad, x, *rest[:5], True, rest[5], [True] * 3
    ),
    "_softmax": lambda x, dim, to_float: aten._softmax(x.float() if to_float else x, dim, False),
    "_log_softmax": lambda x, dim, to_float: aten._log_softmax(x.float() if to_float else x, dim, False),
}

library = torch.library.Library("aten", "IMPL")


def install(_):
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for qualified in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *BEFORE_DISPATCH}:
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in NATIVE:
                library.m.impl(name, "CUDA", _kernel(name), False)
    for fused_attention in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{fused_attention}_sdp")(False)


def on_host(tensor):
    """A CPU tensor over the same memory."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(change, item) for item in value)
    return change(value)


def _kernel(qualified):
    name, _, overload = qualified.partition(".")

    def run(*args, **kwargs):
        card.charge_library_time()
        if name == "zero_" and args[0].nbytes >= CACHE_FLUSH_BYTES and args[0].dtype in (torch.int8, torch.int32):
            return args[0]
        if qualified == "mm" and args[0].numel() * args[1].shape[1] >= PEAK_MATMUL_SIZE:
            return args[0].new_empty(len(args[0]), args[1].shape[1])
        op = getattr(getattr(aten, name), overload or "default")
        if name.startswith(("bitwise", "remainder")) and overload == "Tensor" and not isinstance(args[1], torch.Tensor):
            op = op.overloadpacket.Scalar  # the dispatcher has unwrapped a Python number
        with torch._C.DisableTorchFunction(), torch.no_grad():
            return _Call(name, op, args, kwargs).issue()

    return run


class _Call:
    def __init__(self, name, op, args, kwargs):
        self.name, self.op, self.generator = name, op, None
        self.operands = {}  # by the id of its view on the host: that view, and the tensor
        self.results = []  # views of the new tensors
        self.args = _mapped(self._to_host, args)
        self.kwargs = {key: _mapped(self._to_host, value) for key, value in kwargs.items()}
        self.copies_to_host = name == "copy_" and not args[0].is_cuda

    def issue(self):
        if graphs.captured is None:
            with self._seeded() if torch.Tag.nondeterministic_seeded in self.op.tags else nullcontext():
                return _mapped(self._to_card, self._compute())
        graphs.captured.append(self._replay)
        with self._undoing_writes():  # a capture runs nothing, but the results' shapes are needed
            return _mapped(self._to_card, self._compute())

    def _compute(self):
        on_cpu = ON_CPU.get(self.name) if not self.kwargs else None
        return (on_cpu or self.op)(*self.args, **self.kwargs)

    def _replay(self):
        card.charge_library_time()
        computed = []
        _mapped(computed.append, self._compute())
        new = [x for x in computed if isinstance(x, torch.Tensor) and id(x) not in self.operands]
        for result, values in zip(self.results, new, strict=False):
            result.copy_(values)

    def _to_host(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            view = on_host(value)
            self.operands[id(view)] = view, value
            return view
        if isinstance(value, torch.Tensor) and value.ndim and self.name not in MIXES_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({self.name})")
        if isinstance(value, torch.Generator):
            if value.device.type != "cuda":
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            self.generator = value
            return None
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def _to_card(self, value):
        if not isinstance(value, torch.Tensor) or self.copies_to_host:
            return value
        if id(value) in self.operands:
            tensor = self.operands[id(value)][1]
            if tensor.shape != value.shape:  # an `out` argument that the kernel has resized
                on_host(tensor.resize_(value.shape)).copy_(value)
            return tensor
        tensor = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
        self.results.append(on_host(tensor).copy_(value))
        return tensor

    @contextmanager
    def _seeded(self):
        """The draw follows from the CUDA generator's state and advances it, and leaves the CPU's generator alone."""
        generator, cpu_state = self.generator or torch.cuda.default_generators[0], torch.get_rng_state()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
        generator.set_offset(generator.get_offset() + 4)
        try:
            yield
        finally:
            torch.set_rng_state(cpu_state)

    @contextmanager
    def _undoing_writes(self):
        before = [(view.untyped_storage(), view.untyped_storage().clone()) for view, _ in self.operands.values()]
        yield
        for storage, values in before:
            storage.copy_(values) if storage.nbytes() == values.nbytes() else None
