import pytest
from torch._subclasses.fake_tensor import FakeTensorMode

from kernelpro.intercept.fake_gpu import fake_cuda_tensors


@pytest.fixture
def fake_tensors():
    with fake_cuda_tensors(), FakeTensorMode(allow_non_fake_inputs=True):
        yield
