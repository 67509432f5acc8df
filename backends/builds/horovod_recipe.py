"""Horovod for TensorFlow, over Gloo."""

from neurst_like.backends.builds.recipe import Edit, Recipe

HOROVOD = Recipe(
    engine="horovod",
    version="0.28.1",
    sha256="92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0",
    distribution="horovod",
    edits=(
        Edit(
            "horovod/tensorflow/CMakeLists.txt",
            'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
            "",
            "The XLA ops, which serve GPUs only, include headers that TensorFlow has moved.",
        ),
        Edit(
            "cmake/Modules/FindTensorflow.cmake",
            " ${Tensorflow_LIB_PATH}/python/_pywrap_tensorflow_internal.so",
            "",
            "It is no longer needed, and having no soname it ties the wheel to one environment.",
        ),
        Edit(
            "horovod/runner/js_run.py",
            "from distutils.spawn import find_executable",
            "from shutil import which as find_executable",
            "Python 3.12 has no distutils.",
        ),
        Edit(
            "setup.py",
            "setup_requires=require_list if is_build_action() else [],",
            "",
            "It has setuptools download run-time dependencies that the build does not use.",
        ),
        Edit(
            "CMakeLists.txt",
            "add_subdirectory(third_party/gloo)",
            "add_subdirectory(third_party/gloo EXCLUDE_FROM_ALL)",
            "Gloo is compiled twice, and TensorFlow's library links only the C++17 copy.",
        ),
        Edit(
            "CMakeLists.txt",
            'string(REPLACE "-O2" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
            'string(REPLACE "-O2 -g" "-O2" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
            "Debug information and -O3 make the build much slower and the library much larger.",
        ),
    ),
    environment={
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITHOUT_NVTX": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        # The default follows the CPU that builds, but a cached wheel may run on another one.
        "HOROVOD_BUILD_ARCH_FLAGS": "-mtune=generic",
        "HOROVOD_LOCAL_VERSION": "{label}",
        "MAKEFLAGS": "-j{jobs}",
    },
    commands=(("{python}", "setup.py", "--quiet", "bdist_wheel"),),
)
