import numpy as np
import pytest
import torch
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def one_thread():
    """BLAS picks its order of summation from the thread count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def tensor_cores(monkeypatch):
    """Has Triton's interpreter sum a row's products in one order wherever the row lies, as a GPU does and BLAS not."""

    def dot(self, a, b, total, *_):
        left, right = (np.ascontiguousarray(side.data, total.data.dtype) for side in (a, b))
        return interpreter.TensorHandle(np.einsum("ik,kj", left, right) + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """The interpreter spends most of its time redoing its set-up for each nested call. Once a launch is enough."""
    prepared, prepare, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def prepare_once(function):
        if function.__module__ not in prepared:
            prepared.add(function.__module__)
            return prepare(function)

    def launch_afresh(*arguments, **options):
        prepared.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", prepare_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
