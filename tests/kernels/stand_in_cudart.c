/* Stands in for the CUDA runtime's device calls, when preloaded: devices 0 and 1 are Hoppers, 2 is
   an A100 and 3 a Blackwell with no cooperative launch. It prints what a library sets and launches,
   and runs nothing. A stream's handle is the SM count of its green context. */
#include <cuda.h>
#include <driver_types.h>
#include <elf.h>
#include <stdio.h>
#include <string.h>

static int current;
static int context; /* 0: the thread has none */

int cudaGetDevice(int* device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, context = 1 + device, 0; }
void stand_in_set_context(int id) { context = id; }
int stand_in_context(void) { return context; }

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  const int majors[] = {9, 9, 8, 10};
  *value = attribute == cudaDevAttrMultiProcessorCount            ? 132 - 18 * device
           : attribute == cudaDevAttrComputeCapabilityMajor       ? majors[device]
           : attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? 227 * 1024
           : attribute == cudaDevAttrCooperativeLaunch            ? device != 3
                                                                  : 0;
  return 0;
}

int cudaFuncSetAttribute(const void* kernel, int attribute, int value) {
  const char* what = attribute == cudaFuncAttributeNonPortableClusterSizeAllowed ? "large clusters"
                     : value > 48 * 1024                                         ? "more"
                                                                                 : "48 KB";
  return printf("device %d allows %s\n", current, what), 0;
}

int cudaOccupancyMaxActiveClusters(int* clusters) { return *clusters = 1, 0; }

int cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  printf("device %d launches %u", current, config->gridDim.x);
  for (const cudaLaunchAttribute* a = config->attrs; a < config->attrs + config->numAttrs; ++a)
    printf(" %s=%u",
           a->id == cudaLaunchAttributeClusterDimension                  ? "cluster"
           : a->id == cudaLaunchAttributePreferredClusterDimension       ? "preferred"
           : a->id == cudaLaunchAttributeProgrammaticStreamSerialization ? "pdl"
           : a->id == cudaLaunchAttributeCooperative                     ? "cooperative"
                                                                         : "unknown",
           a->val.clusterDim.x);
  return puts(""), 0;
}

static int encode_tensor_map(void) { return context ? 0 : CUDA_ERROR_INVALID_CONTEXT; }

static int get_context(size_t* handle) { return *handle = context, 0; }

static int get_context_id(CUcontext given, unsigned long long* id) {
  if (!context) puts("a call fails");
  return *id = context, context ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}

static int get_green_context(void* stream, void** green) { return *green = stream, 0; }

static int get_resource(void* green, CUdevResource* resource) {
  return resource->sm.smCount = (size_t)green, 0;
}

int cudaThreadExchangeStreamCaptureMode(void) { return 0; }

/* The handles of a library and of its kernel are the cubin's address. */
static int load_library(const void** library, const void* cubin) { return *library = cubin, 0; }
static int get_kernel(const void** kernel, const void* library) { return *kernel = library, 0; }
static int set_cache(void) { return 0; }
static int set_attribute(int attribute, int value) { return printf("allows %d\n", value), 0; }

/* Prints the parameters that the cubin itself declares, each as its size and its value. */
static int launch_kernel(const CUlaunchConfig* config, const char* cubin, void** arguments) {
  printf("%ux%u blocks of %u:", config->gridDimX, config->gridDimY, config->blockDimX);
  const char* const end = cubin + ((const Elf64_Ehdr*)cubin)->e_shoff;
  unsigned sizes[64] = {0};
  for (const unsigned* word = (const unsigned*)cubin; (const char*)(word + 4) <= end; ++word)
    if (word[0] == 0x000c1704 && word[1] == 0) sizes[word[2] & 63] = word[3] >> 18;
  for (int i = 0; sizes[i]; ++i) {
    unsigned long value = 0;
    printf(" %u:%lx", sizes[i], *(unsigned long*)memcpy(&value, arguments[i], sizes[i]));
  }
  return puts(config->numAttrs ? " in clusters" : ""), 0;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  *function = !strcmp(name, "cuTensorMapEncodeTiled")     ? (void*)encode_tensor_map
              : !strcmp(name, "cuCtxGetCurrent")          ? (void*)get_context
              : !strcmp(name, "cuLibraryLoadData")        ? (void*)load_library
              : !strcmp(name, "cuLibraryGetKernel")       ? (void*)get_kernel
              : !strcmp(name, "cuKernelSetCacheConfig")   ? (void*)set_cache
              : !strcmp(name, "cuKernelSetAttribute")     ? (void*)set_attribute
              : !strcmp(name, "cuLaunchKernelEx")         ? (void*)launch_kernel
              : !strcmp(name, "cuCtxGetId")               ? (void*)get_context_id
              : !strcmp(name, "cuStreamGetGreenCtx")      ? (void*)get_green_context
              : !strcmp(name, "cuGreenCtxGetDevResource") ? (void*)get_resource
                                                          : NULL;
  return 0;
}
