// Stands in for the CUDA, NCCL and libnuma headers, which BytePS's core includes throughout.
//
// They serve the stage between the GPUs of one machine. Here each worker is a machine of its own
// and that stage never runs, so set-up calls do nothing, and calls that would move data fail.
#pragma once

#include <cstddef>

#define HOST_CALL(name, result) \
  template <typename... Arguments> \
  int name(Arguments...) { return result; }

enum { cudaSuccess = 0, ncclSuccess = 0, kHostOnly = 1, cudaErrorCudartUnloading = 4 };
enum { cudaEventBlockingSync, cudaEventDisableTiming, cudaStreamNonBlocking };
enum { cudaHostRegisterDefault, cudaHostRegisterMapped };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum ncclRedOp_t { ncclSum };
enum ncclDataType_t {
  ncclInt8, ncclUint8, ncclInt32, ncclUint64, ncclFloat16, ncclFloat32, ncclFloat64
};

using cudaError_t = int;
using cudaEvent_t = void*;
using cudaStream_t = void*;
using ncclComm_t = void*;
using ncclResult_t = int;
struct ncclUniqueId { char internal[128]; };

inline const char* cudaGetErrorString(int) { return "this build of BytePS has no GPU support"; }
inline const char* ncclGetErrorString(int error) { return cudaGetErrorString(error); }

inline int cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = host;
  return cudaSuccess;
}

HOST_CALL(cudaDeviceGetStreamPriorityRange, cudaSuccess)
HOST_CALL(cudaHostRegister, cudaSuccess)
HOST_CALL(cudaHostUnregister, cudaSuccess)
HOST_CALL(cudaSetDevice, cudaSuccess)
HOST_CALL(cudaStreamCreateWithFlags, cudaSuccess)
HOST_CALL(cudaStreamCreateWithPriority, cudaSuccess)
HOST_CALL(cudaStreamDestroy, cudaSuccess)
HOST_CALL(cudaStreamSynchronize, cudaSuccess)
HOST_CALL(ncclCommInitRank, ncclSuccess)
HOST_CALL(ncclGetUniqueId, ncclSuccess)

HOST_CALL(cudaEventCreateWithFlags, kHostOnly)
HOST_CALL(cudaEventDestroy, kHostOnly)
HOST_CALL(cudaEventRecord, kHostOnly)
HOST_CALL(cudaEventSynchronize, kHostOnly)
HOST_CALL(cudaMemcpy, kHostOnly)
HOST_CALL(cudaMemcpyAsync, kHostOnly)
HOST_CALL(ncclAllGather, kHostOnly)
HOST_CALL(ncclBroadcast, kHostOnly)
HOST_CALL(ncclGroupEnd, kHostOnly)
HOST_CALL(ncclGroupStart, kHostOnly)
HOST_CALL(ncclReduce, kHostOnly)
HOST_CALL(ncclReduceScatter, kHostOnly)

// Reached only when a machine's workers span two PCIe switches.
constexpr int numa_all_nodes_ptr = 0, numa_no_nodes_ptr = 0;
HOST_CALL(numa_bind, 0)
HOST_CALL(numa_max_node, 0)
HOST_CALL(numa_parse_nodestring, 0)
HOST_CALL(numa_set_interleave_mask, 0)
HOST_CALL(numa_set_preferred, 0)

#undef HOST_CALL
