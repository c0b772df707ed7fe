"""Why torch cannot use a GPU that is there. Only NVIDIA's driver can tell, so it is asked."""

import ctypes
import sys
from functools import cache

import torch

_NO_GPU = (34, 100)  # CUDA's errors for a stub of the driver, and for no visible device
_CAPABILITY = (75, 76)  # the attributes that hold a device's major and minor compute capability
_INDEX = "https://download.pytorch.org/whl"


@cache
def unusable_gpu() -> str | None:
    """The cause and the remedy, where torch has no CUDA device. None if there is no GPU either."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    if (error := driver.cuInit(0)) in _NO_GPU:
        return None
    if error:
        return (
            f"NVIDIA's driver is installed, but cannot start (CUDA error {error}). "
            "See what nvidia-smi says; a driver that was just updated needs a restart."
        )
    name, version = ctypes.create_string_buffer(256), ctypes.c_int()
    major, minor = ctypes.c_int(), ctypes.c_int()
    if driver.cuDeviceGetName(name, len(name), 0):
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    for value, attribute in zip((major, minor), _CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0)
    supported = version.value // 1000  # a driver runs every build of its major version of CUDA
    found = f"A GPU is there ({name.value.decode(errors='replace')}), but torch {torch.__version__}"
    if torch.version.cuda is None:
        cause = "was built without CUDA"
    elif int(torch.version.cuda.partition(".")[0]) > supported:
        cause = f"needs CUDA {torch.version.cuda}, and the driver has only CUDA {supported}"
    else:
        return f"{found} cannot start CUDA. `python -c 'import torch; torch.cuda.init()'` says why."
    return f"{found} {cause}. {_remedy(supported, (major.value, minor.value))}"


def _remedy(supported: int, capability: tuple[int, int]) -> str:
    """torch for CUDA 13 has no kernels before Turing, and for CUDA 12.6 none from Blackwell on."""
    is_new = capability >= (10, 0) or (supported >= 13 and capability >= (7, 5))
    needed, build = (13, "cu130") if is_new else (12, "cu126")
    release = torch.__version__.partition("+")[0]
    line = f"`pip install torch=={release}+{build} --index-url {_INDEX}/{build}`"
    if supported < needed:
        return f"Update NVIDIA's driver to one with CUDA {needed} or later, and run {line}."
    return f"Run {line}."
