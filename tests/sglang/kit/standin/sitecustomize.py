"""Let SGLang import its accelerator-only packages on a machine that lacks them.

scripts/sglang-cpu puts this folder on PYTHONPATH, so every server process loads it. Only
import statements inside SGLang get a placeholder: torch and transformers still
see the packages as missing. A placeholder never computes. Running one raises,
so every log-prob the server returns came from SGLang's own PyTorch code.
"""

import builtins
import gc

gc.set_threshold(1_000_000)  # Imports take most of a start, and collecting garbage much of that.

ABSENT = {"sgl_kernel", "triton"}


class Missing:
    """A dotted name that can be imported and mentioned, but not run."""

    def __init__(self, name):
        self.__name__ = name

    def __getattr__(self, attr):
        name = f"{self.__name__}.{attr}"
        if name in KNOWN:
            return KNOWN[name]
        if attr.startswith("__"):
            raise AttributeError(name)
        child = self.__dict__[attr] = Missing(name)
        return child

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} is not available in the CPU kit")

    def __getitem__(self, grid):  # kernel[grid](...)
        return self

    def __or__(self, other):  # annotations such as `tl.dtype | None`
        return self

    __ror__ = __or__


def _kernel(fn=None, *args, **kwargs):
    """A Triton decorator, with or without arguments."""
    return Missing(f"Triton kernel {fn.__name__}") if callable(fn) else _kernel


KNOWN = {
    "triton.__version__": "3.7.0",
    "triton.jit": _kernel,
    "triton.autotune": _kernel,
    "triton.heuristics": _kernel,
    "triton.constexpr_function": lambda fn: fn,
    "triton.Config": lambda *args, **kwargs: None,
    "triton.cdiv": lambda a, b: (a + b - 1) // b,
    "triton.next_power_of_2": lambda n: 2 ** max(n - 1, 0).bit_length(),
    "triton.language.constexpr": lambda value: value,
    "triton.knobs.runtime.kernel_load_start_hook.add": lambda hook: None,
}

_ROOTS = {name: Missing(name) for name in ABSENT}
_real_import = builtins.__import__


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    if (globals or {}).get("__name__") == "torchvision":
        _real_import("declared")
    if level or not (globals or {}).get("__name__", "").startswith("sglang."):
        return _real_import(name, globals, locals, fromlist, level)
    root, *parts = name.split(".")
    if root in ABSENT:
        _real_import("seed_hash")  # both adjust torch, once per process
        _real_import("unpinned")
        module = _ROOTS[root]
        for part in parts if fromlist else ():
            module = getattr(module, part)
        return module
    module = _real_import(name, globals, locals, fromlist, level)
    if fromlist and name == "sglang.srt.mem_cache.pool_host.common":
        module._cuda_host_register = lambda *args, **kwargs: None  # pinning again
    return module


builtins.__import__ = _import
