# Builds BytePS's worker and server without CUDA. Its own setup.py needs CUDA, and downloads.
cmake_minimum_required(VERSION 3.25)
project(byteps_host CXX)

set(CMAKE_CXX_STANDARD 14)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SKIP_RPATH ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/byteps_host)
set(GENERATED ${PROJECT_BINARY_DIR}/generated)
# -fopenmp-simd vectorises the server's sums without OpenMP's threads, which spin when idle.
add_compile_options(-O2 -w -pthread -fopenmp-simd -fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_link_options(-pthread -s -Wl,--version-script=${GENERATED}/exports)
include_directories(. host ${GENERATED} 3rdparty/ps-lite/include)

file(WRITE ${GENERATED}/exports "{ global: byteps_host_*; byteps_server; local: *; };\n")
foreach(header cuda_runtime.h nccl.h numa.h)
  file(WRITE ${GENERATED}/${header} "#include \"host_only.h\"\n")
endforeach()

# The release's ZeroMQ lacks its CMake files, and its configure script needs pkg-config. On Linux
# every answer is known.
file(ARCHIVE_EXTRACT INPUT ${PROJECT_SOURCE_DIR}/zeromq-4.1.4.tar.gz
     DESTINATION ${PROJECT_BINARY_DIR})
set(ZMQ ${PROJECT_BINARY_DIR}/zeromq-4.1.4)
file(WRITE ${ZMQ}/src/platform.hpp "")
file(GLOB ZMQ_SOURCES ${ZMQ}/src/*.cpp)
add_library(zmq STATIC ${ZMQ_SOURCES})
set_target_properties(zmq PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(zmq PUBLIC ${ZMQ}/include)
target_compile_definitions(zmq PRIVATE
  HAVE_CLOCK_GETTIME HAVE_FORK ZMQ_HAVE_EVENTFD ZMQ_HAVE_IFADDRS ZMQ_HAVE_LINUX
  ZMQ_HAVE_SOCK_CLOEXEC ZMQ_HAVE_UIO ZMQ_USE_EPOLL)

# The sources count on headers that older compilers, or Python.h, included for them.
set(MISSING_HEADERS)
foreach(header algorithm array cassert cstdint cstring limits memory stdexcept)
  list(APPEND MISSING_HEADERS "SHELL:-include ${header}")
endforeach()

file(GLOB PS_SOURCES 3rdparty/ps-lite/src/*.cc)
add_library(ps STATIC ${PS_SOURCES})
target_compile_options(ps PUBLIC ${MISSING_HEADERS})
target_link_libraries(ps PUBLIC zmq)

set(COMMON byteps/common)
add_library(server MODULE byteps/server/server.cc ${COMMON}/common.cc ${COMMON}/cpu_reducer.cc
            ${COMMON}/logging.cc ${COMMON}/compressor/compressor_registry.cc)
target_compile_definitions(server PRIVATE BYTEPS_BUILDING_SERVER)
target_link_libraries(server PRIVATE ps)
target_link_options(server PRIVATE -Wl,--no-undefined)

function(tensorflow_flags kind result)
  execute_process(
    COMMAND ${PYTHON} -c "import tensorflow as tf; print(*tf.sysconfig.get_${kind}_flags(), sep=';')"
    OUTPUT_VARIABLE flags OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${flags} PARENT_SCOPE)
endfunction()
tensorflow_flags(compile TF_COMPILE_FLAGS)
tensorflow_flags(link TF_LINK_FLAGS)

add_library(op OBJECT host/push_pull_op.cc)
set_target_properties(op PROPERTIES CXX_STANDARD 17)
# NDEBUG, as in TensorFlow's own build: some of its inline functions differ without it.
target_compile_options(op PRIVATE ${TF_COMPILE_FLAGS} -DNDEBUG -O1)

file(GLOB CORE_SOURCES ${COMMON}/*.cc)
add_library(worker MODULE host/worker.cc ${CORE_SOURCES}
            ${COMMON}/compressor/compressor_registry.cc)
set_target_properties(worker PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(worker PRIVATE op ps ${TF_LINK_FLAGS})
