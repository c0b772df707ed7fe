"""The build step of the native extension, which setuptools runs at install time."""

import sys
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

OPTIMIZATION = "-O3"


class BuildNative(build_ext):
    """Builds with OpenMP where the compiler has it. Without it, the kernels bring a thread pool."""

    def build_extension(self, ext: Extension) -> None:
        ext.depends = [str(header) for header in Path(ext.sources[0]).parent.glob("*.h")]
        if self.compiler.compiler_type == "msvc":
            flags = ["/O2"]
        else:
            flags = [OPTIMIZATION, "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
            flags.append("-fopenmp-simd")  # vectorizes sums, and needs no runtime
            ext.libraries = ["m", "pthread"]
        # Only on Linux does the extension share torch's OpenMP runtime; two runtimes abort.
        if sys.platform == "linux":
            ext.extra_compile_args, ext.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
            try:
                super().build_extension(ext)
            except (CompileError, LinkError):
                self.warn("no OpenMP: the CPU kernels will use threads of their own")
            else:
                return
        ext.extra_compile_args, ext.extra_link_args = flags, []
        super().build_extension(ext)
