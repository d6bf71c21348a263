# SPDX-License-Identifier: Apache-2.0
"""Lets SGLang import its kernels, which PyPI has only for CUDA. To call one is an error.

With `--attention-backend torch_native`, the models of these tests call none.
"""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*arguments, **keywords):
        raise NotImplementedError(f"SGLang called sgl_kernel.{name}, which is not installed")

    return kernel


class Submodules:
    """Finds and loads any submodule, but the one that SGLang has a fallback for."""

    def find_spec(self, name, path, target=None):
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(Submodules())
