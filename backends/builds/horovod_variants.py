"""Horovod with MPI, NCCL or both. Every variant keeps Gloo."""

import dataclasses
import hashlib
import os
import shutil
import subprocess
from collections.abc import Sequence

from neurst_like.backends.builds.horovod_recipe import HOROVOD
from neurst_like.backends.builds.recipe import Edit, Recipe
from neurst_like.errors import ConfigError

OPTIONS = ("mpi", "nccl")

_MPI_EDITS = (
    Edit(
        "CMakeLists.txt",
        "    find_package(MPI ${MPI_REQUIRED})\n",
        '    set(MPI_CXX_COMPILER "$ENV{MPICXX}" CACHE FILEPATH "")\n'
        "    find_package(MPI ${MPI_REQUIRED})\n",
        "Where several MPIs are installed, CMake would choose one itself.",
    ),
)

# The CUDA 12 packages have no nvcc, so the kernels and the static runtime are CUDA 13's. NCCL is
# the package that TensorFlow's own extra installs, since a process can load only one.
_NCCL_VERSION = "2.30.7"
_NCCL_TOOLS = (
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-nvvm==13.0.88",
    f"nvidia-nccl-cu12=={_NCCL_VERSION}",
)
_CUDA = "{tools}/nvidia/cu13"
_NCCL = "{tools}/nvidia/nccl"
_TOOLKIT_NAMES = (  # A wheel can't hold links, and nvcc and CMake look for these.
    ("ln", "-s", "lib", f"{_CUDA}/lib64"),
    ("ln", "-s", "libcudart.so.13", f"{_CUDA}/lib/libcudart.so"),
    ("ln", "-s", "libnccl.so.2", f"{_NCCL}/lib/libnccl.so"),
)
_STREAM = "TensorFlow no longer exports AsGpuStreamValue."
_NCCL_EDITS = (
    Edit(
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);\n",
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream);\n",
        _STREAM,
    ),
    Edit(
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"\n',
        """#include "xla/stream_executor/stream.h"
GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(Stream* stream) {
  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);
}
""",
        _STREAM,
    ),
    Edit(
        "horovod/common/ops/cuda/CMakeLists.txt",
        "add_library(compatible_horovod_cuda_kernels ",
        "add_library(compatible_horovod_cuda_kernels EXCLUDE_FROM_ALL ",
        "The kernels are compiled twice, and TensorFlow's library links one copy.",
    ),
    Edit(
        "horovod/tensorflow/CMakeLists.txt",
        'PROPERTIES PREFIX "")',
        'PROPERTIES PREFIX "" BUILD_RPATH "$ORIGIN/../../nvidia/nccl/lib")',
        "The library must find NCCL in whichever environment it is installed in.",
    ),
    Edit(
        "horovod/tensorflow/CMakeLists.txt",
        "target_link_libraries(${TF_TARGET_LIB} ",
        "target_link_libraries(${TF_TARGET_LIB} -Wl,--whole-archive "
        "$ENV{HOROVOD_CUDA_HOME}/lib/libcudart_static.a -Wl,--no-whole-archive ",
        "Its CUDA calls would bind to TensorFlow's stubs, which load another major version.",
    ),
    Edit(
        "setup.py",
        "require_list = ['cloudpickle',",
        f"require_list = ['nvidia-nccl-cu12>={_NCCL_VERSION},<3', 'cloudpickle',",
        "The library links NCCL.",
    ),
)
_NCCL_ENVIRONMENT = {
    "HOROVOD_GPU_OPERATIONS": "NCCL",
    "HOROVOD_CUDA_HOME": _CUDA,
    "CUDAToolkit_ROOT": _CUDA,
    "HOROVOD_NCCL_INCLUDE": f"{_NCCL}/include",
    "HOROVOD_NCCL_LIB": f"{_NCCL}/lib",
    "HOROVOD_NCCL_LINK": "SHARED",
    # Turing to Blackwell. A later GPU compiles the last one's PTX.
    "HOROVOD_BUILD_CUDA_CC_LIST": "75,80,90,100,120",
}


def to_build(options: Sequence[str]) -> Recipe:
    """The recipe that has those of `OPTIONS`, with this machine's MPI."""
    words = [option for option in OPTIONS if option in options]
    if "mpi" not in words:
        return of_variant(words)
    compiler, key = _find_mpi()
    return dataclasses.replace(of_variant([*words, key]), found={"MPICXX": compiler})


def of_variant(words: Sequence[str]) -> Recipe:
    """The recipe of a build whose label has those words."""
    flags = tuple(f"--{option}" for option in OPTIONS if option in words)
    recipe = dataclasses.replace(HOROVOD, variant=tuple(words), flags=flags)
    if "mpi" in words:
        recipe = dataclasses.replace(
            recipe,
            edits=recipe.edits + _MPI_EDITS,
            environment={**recipe.environment, "HOROVOD_WITHOUT_MPI": "0", "HOROVOD_WITH_MPI": "1"},
        )
    if "nccl" in words:
        recipe = dataclasses.replace(
            recipe,
            edits=recipe.edits + _NCCL_EDITS,
            environment={**recipe.environment, **_NCCL_ENVIRONMENT},
            tools=recipe.tools + _NCCL_TOOLS,
            commands=_TOOLKIT_NAMES + recipe.commands,
        )
    return recipe


def _find_mpi() -> tuple[str, str]:
    """MPI's C++ compiler, and a word that differs between MPIs, which differ in their ABI."""
    name = os.environ.get("MPICXX") or "mpicxx"
    mend = (
        "Load your cluster's MPI module, run `apt-get install libopenmpi-dev` (or libmpich-dev), "
        "or set MPICXX to its C++ compiler."
    )
    if not (compiler := shutil.which(name)):
        raise ConfigError(f"--mpi needs MPI's compiler, and {name} was not found. {mend}")

    def ask(*arguments: str, source: str = "") -> str:
        done = subprocess.run([compiler, *arguments], input=source, capture_output=True, text=True)
        if done.returncode:
            cause = (done.stderr.strip().splitlines() or ["no message"])[0]
            raise ConfigError(f"{compiler} does not work as MPI's compiler ({cause}). {mend}")
        return done.stdout

    macros = ask("-E", "-dM", "-x", "c++", "-", source="#include <mpi.h>\n").splitlines()
    versions = sorted(line for line in macros if "MPI" in line and "VERSION " in line)
    facts = "\n".join([ask("-show"), *versions])
    return os.path.abspath(compiler), f"m{hashlib.sha256(facts.encode()).hexdigest()[:8]}"
