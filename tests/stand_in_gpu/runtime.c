// libcudart over the stand-in driver. Work is done as it is issued, so no stream ever lags.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define NO_STREAM ((cudaStream_t)-1)

static cudaStream_t capturing = NO_STREAM;
static unsigned long long captures;

static int attribute(CUdevice_attribute name) {
  int value;
  cuDeviceGetAttribute(&value, name, 0);
  return value;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Stand-in card",
      .totalGlobalMem = stand_in_capacity(),
      .major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
      .multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE),
      .maxThreadsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .regsPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
      .memoryBusWidth = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH),
      .maxGridSize = {2147483647, 65535, 65535},
  };
  return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorDevicesUnavailable: return "CUDA-capable device(s) is/are busy or unavailable";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "stand-in runtime error";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorStandIn"; }
cudaError_t cudaGetDeviceCount(int *count) { return *count = !cuInit(0), cuInit(0); }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cuInit(0); }
cudaError_t cudaSetDevice(int device) { return stand_in_context(); }
cudaError_t cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
cudaError_t cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int device) {
  return cuDeviceGetAttribute(value, (CUdevice_attribute)name, device);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  return cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult *)status);
}

// Memory

cudaError_t cudaMalloc(void **pointer, size_t bytes) { return stand_in_allocate(pointer, bytes); }
cudaError_t cudaFree(void *pointer) { return pointer ? stand_in_free(pointer), cudaSuccess : stand_in_context(); }
cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) { return posix_memalign(pointer, 512, bytes); }
cudaError_t cudaFreeHost(void *pointer) { return free(pointer), cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *total_bytes = stand_in_capacity();
  *free_bytes = *total_bytes - stand_in_used();
  return stand_in_context();
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  memmove(to, from, bytes);
  return stand_in_sticky_error;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
  memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  memset(attributes, 0, sizeof *attributes);
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaDeviceSynchronize(void) {
  if (capturing != NO_STREAM) return cudaErrorStreamCaptureUnsupported;
  return stand_in_sticky_error ? stand_in_sticky_error : stand_in_context();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return stream == capturing ? cudaErrorStreamCaptureUnsupported : stand_in_sticky_error;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, cudaSuccess; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = aligned_alloc(64, 64);  // PyTorch keeps flags in the low bits
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return *event = calloc(1, sizeof(double)), cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return *(double *)event = stand_in_clock_ms(), cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = *(double *)end - *(double *)start;
  return cudaSuccess;
}

// Graphs: only the state of a capture is kept here. graphs.py keeps the work.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  capturing = stream;
  captures++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  capturing = NO_STREAM;
  *graph = (cudaGraph_t)&captures;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = stream == capturing;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = captures;
  if (graph) *graph = (cudaGraph_t)&captures;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, cudaSuccess; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  *executable = (cudaGraphExec_t)&captures;
  return cudaSuccess;
}
