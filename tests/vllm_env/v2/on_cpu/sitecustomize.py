"""Makes every Python process that has this folder on its path run vLLM's V2 model runner without a GPU.

The runner and its Triton kernels are the real ones. Triton's interpreter executes the kernels with NumPy.
The one exception is the kernel for top-k and top-p, which the interpreter cannot run.
"""

import os
import sys
from importlib.machinery import PathFinder

os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
os.environ["TRITON_INTERPRET"] = "1"
os.environ["TORCHDYNAMO_DISABLE"] = "1"


class _IdleDriver:
    @staticmethod
    def is_active():
        return False


class _CpuBackend:
    """vLLM's CPU build uses Triton only if a back end of this name is listed. Nothing ever calls it."""

    driver = _IdleDriver


def _list_a_cpu_backend():
    from triton.backends import backends

    backends.setdefault("cpu", _CpuBackend)


class _TruncateWithPyTorch:
    """Makes vLLM choose its own PyTorch code for top-k and top-p, as it does where there is no Triton."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "vllm.v1.sample.ops.topk_topp_sampler":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_without_triton(module):
            execute(module)
            module.HAS_TRITON = False

        spec.loader.exec_module = execute_without_triton
        return spec


def _take_any_mask():
    """The interpreter wants a mask of booleans, and makes that of the grammar's kernel of integers."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    store = InterpreterBuilder.create_masked_store

    def store_where_set(self, pointers, values, mask, *rest):
        return store(self, pointers, values, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    InterpreterBuilder.create_masked_store = store_where_set


_list_a_cpu_backend()
_take_any_mask()
sys.meta_path.insert(0, _TruncateWithPyTorch)
