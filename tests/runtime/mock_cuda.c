// A stand-in for libcuda.so.1 that runs nothing. It holds descriptors to the rules in cuda.h, and reports launches.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE

static __thread CUcontext current;
void (*on_launch)(const unsigned *grid_block_and_shared, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  REQUIRE(config->gridDimY <= 65535 && config->gridDimZ <= 65535 && config->blockDimX <= 1024);
  if (on_launch) on_launch(&config->gridDimX, parameters);
  else printf("%u %u %u %u %u\n", config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->sharedMemBytes);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
    const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  int half = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 ||
             type == CU_TENSOR_MAP_DATA_TYPE_UINT16;
  unsigned inner_bytes = box[0] * (half ? 2 : 4);
  REQUIRE((size_t)map % 64 == 0 && (size_t)address % 16 == 0 && rank >= 1 && rank <= 5);
  REQUIRE(inner_bytes % 16 == 0 && (!swizzle || inner_bytes <= 16u << swizzle));
  REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);  // zeros, which padding relies on
  for (unsigned axis = 0; axis < rank; axis++) {
    REQUIRE(sizes[axis] >= 1 && sizes[axis] <= 1ull << 32 && box[axis] >= 1 && box[axis] <= 256);
    REQUIRE(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ull << 40));
  }
  memset(map, 0, sizeof *map);
  memcpy(map, &address, sizeof address);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  int shared = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ||
               attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
  int capability = atoi(getenv("MOCK_CAPABILITY") ?: "90");
  *value = shared ? 227 * 1024 : 1;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
  return CUDA_SUCCESS;
}

// Device memory is the host's. It starts out as NaN, and `allocations` counts what has not been freed.
int allocations;

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  REQUIRE(bytes && !posix_memalign((void **)address, 256, bytes));
  memset((void *)*address, 0xFF, bytes);
  allocations++;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context" : "invalid argument";
  return CUDA_SUCCESS;
}

#define SUCCEEDS(declaration, effect) CUresult declaration { effect; return CUDA_SUCCESS; }
SUCCEEDS(cuInit(unsigned flags), )
SUCCEEDS(cuMemFree(CUdeviceptr address), free((void *)address); allocations--)
SUCCEEDS(cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes), memcpy((void *)to, from, bytes))
SUCCEEDS(cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes), memcpy(to, (void *)from, bytes))
SUCCEEDS(cuCtxSynchronize(void), )
SUCCEEDS(cuCtxGetCurrent(CUcontext *context), *context = current)
SUCCEEDS(cuCtxSetCurrent(CUcontext context), current = context)
SUCCEEDS(cuCtxGetDevice(CUdevice *device), *device = 0)
SUCCEEDS(cuCtxGetLimit(size_t *value, CUlimit limit), *value = 0)
SUCCEEDS(cuCtxSetLimit(CUlimit limit, size_t value), )
SUCCEEDS(cuDeviceGet(CUdevice *device, int number), *device = number)
SUCCEEDS(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), *context = (CUcontext)1)
SUCCEEDS(cuDriverGetVersion(int *version), *version = CUDA_VERSION)
SUCCEEDS(cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value), )
SUCCEEDS(cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config), )
SUCCEEDS(cuModuleLoadData(CUmodule *module, const void *image), *module = (CUmodule)1)
SUCCEEDS(cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name), *function = (CUfunction)1)
SUCCEEDS(cuModuleUnload(CUmodule module), )
SUCCEEDS(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status), *status = CU_STREAM_CAPTURE_STATUS_NONE)
