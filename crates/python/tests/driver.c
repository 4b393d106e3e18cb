// A CUDA driver that describes an H100, loads anything, and hands each launch to the test.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

void (*on_launch)(const char* symbol, void* stream, uint64_t** arguments);

// The stream follows seven sizes and their padding.
static int launch(void** config, const char* symbol, uint64_t** arguments, void* extra) {
  if (on_launch) on_launch(symbol, config[4], arguments);
  return 0;
}

static int encode(uint64_t* map, int type, int rank, uint64_t address) { return *map = address, 0; }

// A graph is its own executable. Its nodes run in the order that its edges give.
typedef struct { const char* symbol; uint32_t sizes[7]; uint64_t** arguments; void* extra; } Parameters;
typedef struct Node { Parameters parameters; struct Node* next; } Node;
int is_capturing, graphs_made, graphs_launched;

static int add_edge(Node** graph, Node** from, Node** to, const char* kind) { return (*from)->next = *to, kind[0] != 1 || kind[2] != 1; }

int cuStreamIsCapturing(void* stream, int* status) { return *status = is_capturing, 0; }
int cuGraphCreate(Node*** graph) { return *graph = calloc(1, sizeof(Node*)), graphs_made++, 0; }
int cuGraphInstantiateWithFlags(Node*** executable, Node** graph) { return *executable = graph, 0; }
int cuGraphExecKernelNodeSetParams(Node** graph, Node* node, Parameters* parameters) { return node->parameters = *parameters, 0; }

int cuGraphAddKernelNode(Node** node, Node** graph) {
  *node = calloc(1, sizeof(Node));
  return *graph = *graph ? *graph : *node, 0;
}

int cuGraphLaunch(Node** graph, void* stream) {
  for (Node* node = *graph; node && on_launch; node = node->next) on_launch(node->parameters.symbol, stream, node->parameters.arguments);
  return graphs_launched++, 0;
}

int cuGetProcAddress(const char* name, void** found) {
  return *found = strstr(name, "Launch") ? (void*)launch : strstr(name, "Graph") ? (void*)add_edge : encode, 0;
}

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
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuGraphDestroy) SUCCEEDS(cuGraphExecDestroy)
