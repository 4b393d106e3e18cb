// A CUDA driver that describes an H100, loads anything, and hands each launch to the test.
#include <stdint.h>
#include <string.h>

void (*on_launch)(const char* symbol, void* stream, uint64_t** arguments);

// The stream follows seven sizes and their padding.
static int launch(void** config, const char* symbol, uint64_t** arguments, void* extra) {
  if (on_launch) on_launch(symbol, config[4], arguments);
  return 0;
}

static int encode(uint64_t* map, int type, int rank, uint64_t address) { return *map = address, 0; }

int cuGetProcAddress(const char* name, void** found) { return *found = strstr(name, "Launch") ? (void*)launch : encode, 0; }
int cuModuleGetFunction(char** function, void* module, const char* name) { return *function = strdup(name), 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "NVIDIA H100 80GB HBM3"), 0; }
int cuDeviceTotalMem_v2(uint64_t* bytes) { return *bytes = 80ull << 30, 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  static const int values[] = {[13] = 1980000, [16] = 132, [38] = 50 << 20, [39] = 2048, [75] = 9, [81] = 228 << 10, [82] = 65536, [97] = 227 << 10};
  return *value = values[attribute], 0;
}

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuFuncSetAttribute)
