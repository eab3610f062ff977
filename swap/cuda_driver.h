/* The CUDA driver API, loaded at run time so that one build runs with or without a GPU. */
#pragma once

#include <cuda.h>
#include <overspill/overspill.h>

/* cuda.h maps some of these names to versioned symbols, such as cuMemAlloc_v2. The names expand
 * before they are used, so each pointer has the type and the symbol that linking would give it. */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit)                                                                                      \
    X(cuDriverGetVersion)                                                                          \
    X(cuGetErrorString)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetPCIBusId)                                                                         \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDevicePrimaryCtxRelease)                                                                   \
    X(cuCtxPushCurrent)                                                                            \
    X(cuCtxPopCurrent)                                                                             \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleGetFunction)                                                                         \
    X(cuModuleUnload)                                                                              \
    X(cuLaunchKernel)                                                                              \
    X(cuMemGetInfo)                                                                                \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemsetD8Async)                                                                             \
    X(cuMemHostRegister)                                                                           \
    X(cuMemHostUnregister)                                                                         \
    X(cuMemcpyHtoDAsync)                                                                           \
    X(cuMemcpyDtoHAsync)                                                                           \
    X(cuMemcpyDtoDAsync)                                                                           \
    X(cuPointerGetAttribute)                                                                       \
    X(cuStreamCreate)                                                                              \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamQuery)                                                                               \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamWaitEvent)                                                                           \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventRecord)                                                                               \
    X(cuEventSynchronize)

#define CUDA_DECLARE(name) __typeof__(name) *(name);

typedef struct {
    CUDA_FUNCTIONS(CUDA_DECLARE)
} cuda_driver;

/* Loads and initialises the driver, which then stays loaded. */
osp_status cuda_driver_load(cuda_driver *driver);

/* OSP_ERROR_DEVICE, with the driver's words for `result`, unless that is success. */
osp_status cuda_check(const cuda_driver *driver, CUresult result, const char *call);
