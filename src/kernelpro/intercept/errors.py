"""How a candidate's code fails where the GPU is faked."""

NO_GRAPHS = "CUDA graphs cannot be interpreted"


class CudaBuildError(Exception):
    """The code does not compile, or a launch does not fit the kernel or the chip."""


class NeedsGpu(BaseException):
    """This machine lacks something; the code is not at fault. Not an Exception, so that no fallback swallows it."""


class IllegalAccess(BaseException):
    """A load or store outside the kernel's tensors. Not an Exception: on a GPU it cannot be caught either."""

    integers: tuple[int, ...] = ()  # the launch's integer arguments, for whoever knows them to fill in
    address = 0


class DataRace(BaseException):
    """The threads of a CUDA kernel lack a barrier, or wait at one for ever."""


class FailedAssertion(AssertionError, RuntimeError, IndexError):
    """A device-side assertion. For a bad index PyTorch raises a RuntimeError on a GPU, and an IndexError on a CPU."""
