// libcuda.so.1 over host memory. The entry points that are not written here succeed and do nothing.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "card.h"

#undef cuGetProcAddress

enum { PAGE = 4096, CONTEXT_BYTES = 8 << 20, DEFAULT_MIB = 4000, LOG_DESCRIPTOR = 200 };

typedef struct Allocation {
  struct Allocation *next;
  size_t bytes;
} Allocation;  // in the page before the memory

typedef void (*LaunchListener)(CUfunction, unsigned, unsigned, unsigned, void **);

static Allocation *allocations;
static size_t used_bytes;
static int log_descriptor = -1, initialised_in, has_context;
static double added_ms;
LaunchListener stand_in_listener;
int stand_in_sticky_error;

// Before any confinement, so that the workers that are forked later can write to it.
__attribute__((constructor)) static void open_log(void) {
  const char *path = getenv("CUDA_STAND_IN_LOG");
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT, 0666) : -1;
  if (file >= 0) {
    log_descriptor = fcntl(file, F_DUPFD, LOG_DESCRIPTOR);
    close(file);
  }
}

double stand_in_clock_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6 + added_ms;
}

void stand_in_advance_clock(double ms) { added_ms += ms; }

size_t stand_in_capacity(void) {
  const char *mib = getenv("CUDA_STAND_IN_MIB");
  return (size_t)(mib ? atol(mib) : DEFAULT_MIB) << 20;
}

size_t stand_in_used(void) { return used_bytes; }

static int another_process_has_a_context(void) {
  Dl_info self;
  dladdr(&allocations, &self);
  int file = open(self.dli_fname, O_RDONLY | O_CLOEXEC);  // stays open: the lock ends with the process
  return flock(file, LOCK_EX | LOCK_NB) && !close(file);
}

int stand_in_context(void) {
  int error = cuInit(0);
  if (error || has_context) return error;
  if (stand_in_capacity() < CONTEXT_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  if (getenv("CUDA_STAND_IN_EXCLUSIVE") && another_process_has_a_context()) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  has_context = 1;
  if (log_descriptor >= 0) dprintf(log_descriptor, "context\n");
  return CUDA_SUCCESS;
}

int stand_in_allocate(void **pointer, size_t bytes) {
  int error = stand_in_context();
  if (error) return error;
  if (used_bytes + bytes > stand_in_capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  Allocation *new = mmap(0, PAGE + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (new == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *new = (Allocation){allocations, bytes};
  allocations = new;
  used_bytes += bytes;
  *pointer = (char *)new + PAGE;
  return CUDA_SUCCESS;
}

void stand_in_free(void *pointer) {
  Allocation *old = (Allocation *)((char *)pointer - PAGE), **link = &allocations;
  while (*link != old) link = &(*link)->next;
  *link = old->next;
  used_bytes -= old->bytes;
  munmap(old, PAGE + old->bytes);
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr pointer) {
  for (Allocation *each = allocations; each; each = each->next) {
    *base = (CUdeviceptr)each + PAGE;
    *bytes = each->bytes;
    if (*base <= pointer && pointer < *base + *bytes) return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  CUdeviceptr base;
  size_t bytes;
  *(CUdeviceptr *)value = pointer;
  return cuMemGetAddressRange(&base, &bytes, pointer);
}

CUresult cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (initialised_in && initialised_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;  // CUDA does not survive a fork
  initialised_in = getpid();
  return visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  static const int h100[CU_DEVICE_ATTRIBUTE_MAX] = {
      [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
      [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
      [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
      [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
      [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
      [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 65536,
      [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 65536,
      [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 49152,
      [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 232448,
      [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 233472,
      [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 << 20,
      [CU_DEVICE_ATTRIBUTE_CLOCK_RATE] = 1980000,
      [CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE] = 2619000,
      [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 5120,
  };
  *value = attribute < CU_DEVICE_ATTRIBUTE_MAX ? h100[attribute] : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0; }
CUresult cuDeviceGetCount(int *count) { return *count = 1, cuInit(0); }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = has_context ? (CUcontext)&has_context : 0, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "stand-in driver error", CUDA_SUCCESS; }
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return *table = 0, CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)&has_context;
  return stand_in_context();
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = has_context;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
  if (status) *status = !*function;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = malloc(1), CUDA_SUCCESS; }
CUresult cuModuleLoad(CUmodule *module, const char *path) { return *module = malloc(1), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = malloc(1);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

// A map holds only its address here: Triton passes the sizes and strides beside it.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  memcpy(map, &address, sizeof address);
  return (size_t)address % 16 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters, void **extra) {
  if (y > 65535 || z > 65535) return CUDA_ERROR_INVALID_VALUE;
  if (stand_in_listener) stand_in_listener(function, x, y, z, parameters);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, 1, 1, 1, 0, 0, parameters, extra);
}
