// libnvidia-ml.so.1: one card that draws 300 W, and whose energy counter moves ten times a second.
#include <time.h>

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, 0; }

int nvmlDeviceGetTotalEnergyConsumption(void *device, unsigned long long *millijoules) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *millijoules = (now.tv_sec * 10ULL + now.tv_nsec / 100000000) * 30000;
  return 0;
}

// PyTorch looks these up before it words an out-of-memory error. The card lists no processes.
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { return *device = (void *)1, 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) { return *count = 0, 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return 3; }  // NVML_ERROR_NOT_SUPPORTED
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return 3; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, 0; }
