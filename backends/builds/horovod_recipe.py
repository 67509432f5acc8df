"""Horovod for TensorFlow, over Gloo."""

from neurst_like.backends.builds.recipe import Edit, Recipe

_WAKE = "A sum waited for the next tick of a timer, and a fast timer took the step's CPU time."
_WAKE_ON_WORK = (
    Edit(
        "horovod/common/tensor_queue.h",
        "#include <iostream>\n",
        "#include <chrono>\n#include <condition_variable>\n#include <iostream>\n",
        _WAKE,
    ),
    Edit(
        "horovod/common/tensor_queue.h",
        "protected:\n",
        """  void WaitForWork(std::chrono::steady_clock::duration limit) {
    std::unique_lock<std::mutex> lock(mutex_);
    work_.wait_for(lock, limit, [this] { return !tensor_table_.empty(); });
  }

protected:
  std::condition_variable work_;

""",
        _WAKE,
    ),
    Edit(
        "horovod/common/tensor_queue.cc",
        "  return Status::OK();\n",
        "  work_.notify_one();\n  return Status::OK();\n",
        _WAKE,
        count=2,
    ),
    Edit(
        "horovod/common/operations.cc",
        "    std::this_thread::sleep_for(sleep_duration);\n",
        """    static const bool wake = GetBoolEnvOrDefault("HOROVOD_WAKE_ON_WORK", false);
    if (wake) {
      state.process_set_table.Get(0).tensor_queue.WaitForWork(sleep_duration);
    } else {
      std::this_thread::sleep_for(sleep_duration);
    }
""",
        _WAKE,
    ),
)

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
        Edit(
            "horovod/common/gloo/gloo_context.cc",
            "  device_attr.iface = gloo_iface_;\n  device_attr.ai_family = AF_UNSPEC;\n"
            "  auto dev = CreateDevice(device_attr);\n\n",
            "  device_attr.iface = global_context.gloo_iface_;\n"
            "  device_attr.ai_family = AF_UNSPEC;\n  auto dev = CreateDevice(device_attr);\n\n",
            "A process set forgot HOROVOD_GLOO_IFACE, and listened where the host's name pointed.",
        ),
        *_WAKE_ON_WORK,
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
