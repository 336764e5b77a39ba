"""The dtypes in which the C kernels are tested."""

import pytest
import torch

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
