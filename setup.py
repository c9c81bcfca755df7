"""What pyproject.toml cannot say: the package layout, and one CPU kernel library per instruction set."""

import platform
from copy import copy
from glob import glob

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=fast", "-fvisibility=hidden", "-fopenmp"]
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512bf16": [*AVX512, "-mavx512bf16", "-mavx512vnni"]}
TARGETS = X86 if platform.machine() == "x86_64" else {"portable": []}
ROOTS = {"foveal": "src/foveal", "foveal.services": "services", "foveal.kernels": "kernels"}


class BuildApart(build_ext):
    """The libraries are compiled at once from one source, so each needs a folder of its own for the object file."""

    def build_extension(self, extension: Extension) -> None:
        own = copy(self)
        own.build_temp = f"{self.build_temp}/{extension.name}"
        build_ext.build_extension(own, extension)


setup(
    cmdclass={"build_ext": BuildApart},
    options={"build_ext": {"parallel": len(TARGETS)}},
    package_dir=ROOTS,
    packages=sorted(
        {*ROOTS}
        | {
            f"{root}.{name}"
            for root, folder in ROOTS.items()
            for name in find_namespace_packages(folder, exclude=["*__pycache__", "services*", "kernels*"])
        }
    ),
    package_data={"": ["py.typed", "*.pyi", "*.h", "*.cpp", "*.html", "*.css", "*.js", "*.svg"]},
    ext_modules=[
        Extension(
            f"foveal.kernels.cpu._{name}",
            sources=sorted(glob("kernels/cpu/*.cpp")),
            depends=glob("kernels/cpu/*.h"),
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-fopenmp"],
            optional=True,  # Without a compiler the install succeeds, and the reference kernels run.
        )
        for name, flags in TARGETS.items()
    ],
)
