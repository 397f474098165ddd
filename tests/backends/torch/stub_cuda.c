/* A CUDA driver that runs nothing, and remembers the last launch. */
#include <stdint.h>
#include <string.h>

typedef struct { unsigned grid[3], block[3], shared; void *stream; } Config;

uint64_t last[8]; /* function, stream, programs, threads, and the first four arguments */
int n_modules, status;

int cuLaunchKernelEx(Config *config, void *function, void **arguments, void **extra) {
    last[0] = (uint64_t)function;
    last[1] = (uint64_t)config->stream;
    last[2] = config->grid[0] * config->grid[1] * config->grid[2];
    last[3] = config->block[0];
    if (last[2] > 1) { /* not the empty kernel */
        for (int i = 0; i < 3; i++) memcpy(&last[4 + i], arguments[i], 8);
        memcpy(&last[7], arguments[3], 4);
    }
    return status;
}
int cuModuleLoadData(intptr_t *module, void *image) { *module = ++n_modules; return status; }
int cuModuleGetFunction(intptr_t *function, intptr_t module) { *function = module; return 0; }
int cuPointerGetAttribute(uint64_t *data, int which, uint64_t address) { *data = address; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "out of memory"; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 49152; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }

#define NOTHING(name) int name() { return 0; }
NOTHING(cuCtxGetDevice) NOTHING(cuCtxGetLimit) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxSetLimit)
NOTHING(cuDeviceGet) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuDriverGetVersion)
NOTHING(cuFuncSetAttribute) NOTHING(cuFuncSetCacheConfig) NOTHING(cuModuleUnload)
NOTHING(cuPointerGetAttributes)
