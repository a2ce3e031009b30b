/* A stand-in for the CUDA driver, libcuda.so.1, with the calls that describe a machine's GPUs.
 *
 * Each call reads the environment afresh:
 *   STANDIN_GPUS            number of GPUs (default 4); with 0, cuInit fails as it does without a device
 *   STANDIN_CAPABILITY      compute capability (default 8.0)
 *   STANDIN_DRIVER_VERSION  1000 * major + 10 * minor of the newest CUDA that the driver runs (default 12020)
 *   STANDIN_GPU_MEMORY_MB   memory of each GPU (default 40960)
 *   STANDIN_INIT_ERROR      a CUresult that cuInit returns instead of succeeding
 * Result codes and attribute numbers are those of the driver API's cuda.h.
 */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

static int initialized;

static const char *setting(const char *name, const char *usual) {
  const char *value = getenv(name);
  return value && *value ? value : usual;
}

static int gpu_count(void) { return atoi(setting("STANDIN_GPUS", "4")); }

static int check_device(int device) {
  if (!initialized) return NOT_INITIALIZED;
  return device >= 0 && device < gpu_count() ? SUCCESS : INVALID_DEVICE;
}

int cuInit(unsigned flags) {
  int result = flags ? INVALID_VALUE : atoi(setting("STANDIN_INIT_ERROR", "0"));
  if (!result && !gpu_count()) result = NO_DEVICE;
  initialized = !result;
  return result;
}

int cuDriverGetVersion(int *version) {
  *version = atoi(setting("STANDIN_DRIVER_VERSION", "12020"));
  return SUCCESS;
}

int cuDeviceGetCount(int *count) {
  if (!initialized) return NOT_INITIALIZED;
  *count = gpu_count();
  return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
  int result = check_device(ordinal);
  if (!result) *device = ordinal;
  return result;
}

int cuDeviceGetName(char *name, int length, int device) {
  int result = check_device(device);
  if (!result) snprintf(name, length, "Stand-in GPU");
  return result;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int major = 0, minor = 0, result = check_device(device);
  if (result) return result;
  if (attribute != CAPABILITY_MAJOR && attribute != CAPABILITY_MINOR) return INVALID_VALUE;
  sscanf(setting("STANDIN_CAPABILITY", "8.0"), "%d.%d", &major, &minor);
  *value = attribute == CAPABILITY_MAJOR ? major : minor;
  return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
  int result = check_device(device);
  if (!result) *bytes = (size_t)atoll(setting("STANDIN_GPU_MEMORY_MB", "40960")) << 20;
  return result;
}

int cuGetErrorName(int error, const char **name) {
  switch (error) {
    case SUCCESS: *name = "CUDA_SUCCESS"; break;
    case INVALID_VALUE: *name = "CUDA_ERROR_INVALID_VALUE"; break;
    case NOT_INITIALIZED: *name = "CUDA_ERROR_NOT_INITIALIZED"; break;
    case 34: *name = "CUDA_ERROR_STUB_LIBRARY"; break;
    case NO_DEVICE: *name = "CUDA_ERROR_NO_DEVICE"; break;
    case INVALID_DEVICE: *name = "CUDA_ERROR_INVALID_DEVICE"; break;
    case 803: *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; break;
    case 804: *name = "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE"; break;
    case 999: *name = "CUDA_ERROR_UNKNOWN"; break;
    default: *name = NULL; return INVALID_VALUE;
  }
  return SUCCESS;
}
