// Stands in for libamdhip64, over the model. Its events count launches, not time.
// MODEL_GFX lists the devices' archs, and MODEL_LOG gets the HIP_VISIBLE_DEVICES of each user.
// MODEL_PARTITIONS says how many devices share a card.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "waves.hpp"

namespace {

using Graph = std::vector<std::function<void()>>;
constexpr int kComputeUnits = 3, kNoDevice = 100;
constexpr size_t kPage = 4096;
Graph* capturing;
double operations;
int current;
std::map<void*, std::pair<void*, size_t>> mappings;

std::vector<std::string> split(const std::string& list) {
  std::vector<std::string> words;
  std::istringstream stream(list);
  for (std::string word; getline(stream, word, ',');) words.push_back(word);
  return words;
}

std::vector<std::string> archs() { return split(getenv("MODEL_GFX") ?: "gfx942"); }

int partitions() { return atoi(getenv("MODEL_PARTITIONS") ?: "1"); }

std::vector<int> visible() {
  std::vector<int> devices;
  if (const char* list = getenv("HIP_VISIBLE_DEVICES"))
    for (const auto& word : split(list)) devices.push_back(stoi(word));
  else
    for (size_t i = 0; i < archs().size(); ++i) devices.push_back(i);
  return devices;
}

}  // namespace

hipError_t enqueue(std::function<void()> operation) {
  if (capturing)
    capturing->push_back(operation);
  else
    operation(), ++operations;
  return hipSuccess;
}

extern "C" {

void model_launch(dim3 grid, dim3 block, void (*lane)(const void*), const void* closure,
                  size_t bytes, char* lds, char* lds_end) {
  const std::string copy(static_cast<const char*>(closure), bytes);
  enqueue([=] { run_grid(grid, block, [&] { lane(copy.data()); }, lds, lds_end); });
}

void model_sleep() { usleep(100); }

uint64_t model_clock() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 100000000 + now.tv_nsec / 10;
}

int hipGetDeviceCount(int* count) { return (*count = visible().size()) ? 0 : kNoDevice; }
int hipSetDevice(int device) { return current = device, 0; }
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }
int hipDriverGetVersion(int* version) { return *version = 60000000, 0; }
hipError_t hipGetLastError() { return hipSuccess; }
const char* hipGetErrorString(hipError_t) { return "the model's error"; }
const char* hipGetErrorName(hipError_t) { return "hipErrorInvalidValue"; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  sprintf(properties->gcnArchName, "%s:sramecc+:xnack-", archs()[visible()[device]].c_str());
  return hipSuccess;
}

// For hip-python, which also gave the offsets.
int hipGetDevicePropertiesR0600(char* properties, int device) {
  sprintf(properties + OFFSET_name, "Modelled %s", archs()[visible()[device]].c_str());
  hipGetDeviceProperties(reinterpret_cast<hipDeviceProp_t*>(properties + OFFSET_gcnArchName),
                         device);
  *reinterpret_cast<int*>(properties + OFFSET_multiProcessorCount) = kComputeUnits;
  *reinterpret_cast<int*>(properties + OFFSET_clockRate) = 1000000;
  *reinterpret_cast<int*>(properties + OFFSET_pciBusID) = visible()[device] / partitions();
  return 0;
}

int hipDeviceGetPCIBusId(char* address, int bytes, int device) {
  const auto [card, function] = div(visible()[device], partitions());
  return snprintf(address, bytes, "0000:%02x:00.%x", card, function), 0;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  const int values[] = {kComputeUnits, 0, 100000, 64 << 10};
  return *value = values[attribute], hipSuccess;
}

hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 1, hipSuccess;
}

int hipMemGetInfo(size_t* free, size_t* total) { return *free = *total = size_t(2) << 30, 0; }

// It ends at a page that cannot be touched, so that a stray load is a crash.
hipError_t hipMalloc(void** data, size_t bytes) {
  const size_t used = (bytes + 15) / 16 * 16, open = (used + kPage - 1) / kPage * kPage;
  char* base =
      static_cast<char*>(mmap(0, open + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(base + kPage, open, PROT_READ | PROT_WRITE);
  *data = base + kPage + open - used;
  mappings[*data] = {base, open + 2 * kPage};
  return hipSuccess;
}

hipError_t hipFree(void* data) {
  if (data && !mappings.count(data)) return hipErrorInvalidValue;
  if (data) munmap(mappings[data].first, mappings[data].second), mappings.erase(data);
  return hipSuccess;
}

int hipMemsetAsync(void* to, int byte, size_t bytes, hipStream_t) {
  return enqueue([=] { memset(to, byte, bytes); });
}

int hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) {
  return enqueue([=] { memcpy(to, from, bytes); });
}

hipError_t hipMemcpyToSymbolAsync(const void* symbol, const void* from, size_t bytes, size_t offset,
                                  hipMemcpyKind, hipStream_t) {
  return enqueue([=] { memcpy((char*)symbol + offset, from, bytes); });
}

hipError_t hipMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t bytes,
                       size_t lines, hipMemcpyKind) {
  for (size_t i = 0; i < lines; ++i)
    memcpy(static_cast<char*>(to) + i * to_pitch, static_cast<const char*>(from) + i * from_pitch,
           bytes);
  return hipSuccess;
}

int hipStreamCreate(hipStream_t* stream) {
  if (FILE* log = getenv("MODEL_LOG") ? fopen(getenv("MODEL_LOG"), "a") : nullptr)
    fprintf(log, "%s\n", getenv("HIP_VISIBLE_DEVICES") ?: "all"), fclose(log);
  return *stream = &current, 0;
}

int hipStreamSynchronize(hipStream_t) { return capturing ? hipErrorInvalidValue : hipSuccess; }
int hipStreamBeginCapture(hipStream_t, int) { return capturing = new Graph, 0; }
int hipStreamEndCapture(hipStream_t, Graph** graph) { return *graph = capturing, capturing = 0, 0; }
hipError_t hipStreamGetCaptureInfo(hipStream_t, hipStreamCaptureStatus* status,
                                   unsigned long long* id) {
  *status = capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return *id = reinterpret_cast<uintptr_t>(capturing), hipSuccess;
}
int hipGraphInstantiateWithFlags(Graph** copy, Graph* graph, long) {
  return *copy = new Graph(*graph), 0;
}
int hipGraphUpload(Graph*, hipStream_t) { return 0; }
int hipGraphDestroy(Graph* graph) { return delete graph, 0; }
int hipGraphExecDestroy(Graph* graph) { return delete graph, 0; }

int hipGraphLaunch(Graph* graph, hipStream_t) {
  for (const auto& operation : *graph) enqueue(operation);
  return 0;
}

hipError_t hipEventCreate(hipEvent_t* event) { return *event = new double, hipSuccess; }
hipError_t hipEventDestroy(hipEvent_t event) { return delete event, hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t) { return *event = operations, hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  return *milliseconds = *end - *start, hipSuccess;
}

}  // extern "C"
