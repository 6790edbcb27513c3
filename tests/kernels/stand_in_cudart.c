/* Stands in for the CUDA runtime's device calls, when preloaded: devices 0 and 1 are Hoppers, and
   device 2 is an A100. It prints what a library sets and launches, and runs nothing. */
#include <stdio.h>

enum { kMultiprocessors = 16, kMajor = 75 };
static int current;

int cudaGetDevice(int* device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, 0; }

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == kMultiprocessors ? 132 - 18 * device
           : attribute == kMajor         ? 9 - device / 2
                                         : 0;
  return 0;
}

int cudaFuncSetAttribute(const void* kernel, int attribute, int value) {
  return printf("device %d allows %s\n", current, value > 48 * 1024 ? "more" : "48 KB"), 0;
}

int cudaLaunchKernelExC(const unsigned* grid, const void* kernel, void** arguments) {
  return printf("device %d launches %u\n", current, *grid), 0;
}

static int encode_tensor_map(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  return *function = encode_tensor_map, 0;
}
