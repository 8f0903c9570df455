"""How a candidate's code fails where the GPU is faked."""

NO_GRAPHS = "CUDA graphs cannot be interpreted"


class CudaBuildError(Exception):
    """The code does not compile, or a launch does not fit the kernel or the chip."""


class NeedsGpu(BaseException):
    """This machine lacks something; the code is not at fault. Not an Exception, so that no fallback swallows it."""
