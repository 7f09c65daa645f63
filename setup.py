"""Builds csrc, the CPU kernels. Everything else is in pyproject.toml."""

import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class SideBySide(build_ext):
    """Compiles the files at the same time. Each instruction set has one, and setuptools would take them in turn."""

    def build_extensions(self) -> None:
        in_turn = self.compiler.compile

        def compile_all(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda source: in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_all
        super().build_extensions()


# torch's Linux wheels load libgomp, whose pool the kernels then share. Apple's compiler has no OpenMP.
openmp = ["-fopenmp"] if sys.platform == "linux" else []
# Contraction is off so that a sum rounds alike in every loop that computes it.
flags = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv"]

native = Extension(
    "latentfuse_kernels._native",
    sources=sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    extra_compile_args=[*flags, "-fno-strict-aliasing", "-fvisibility=hidden", *openmp],
    extra_link_args=openmp,
)
setup(ext_modules=[native], cmdclass={"build_ext": SideBySide}, options={"bdist_wheel": {"py_limited_api": "cp310"}})
