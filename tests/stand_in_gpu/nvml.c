// libnvidia-ml.so.1: one card that draws 300 W, and whose energy counter moves ten times a second.
#include <time.h>

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, 0; }

int nvmlDeviceGetTotalEnergyConsumption(void *device, unsigned long long *millijoules) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *millijoules = (now.tv_sec * 10ULL + now.tv_nsec / 100000000) * 30000;
  return 0;
}
