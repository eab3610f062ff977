#include "swap/cuda_driver.h"

#include "base/error.h"

#include <dlfcn.h>

#define QUOTED(name) #name

osp_status cuda_check(const cuda_driver *driver, CUresult result, const char *call) {
    if (result == CUDA_SUCCESS)
        return OSP_OK;
    const char *cause = NULL;
    driver->cuGetErrorString(result, &cause);
    return FAIL(OSP_ERROR_DEVICE, "CUDA error %d in %s: %s", (int)result, call,
                cause ? cause : "unknown");
}

osp_status cuda_driver_load(cuda_driver *driver) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(OSP_ERROR_DEVICE, "no NVIDIA driver was found: %s", dlerror());
    const char *missing = NULL;
#define CUDA_RESOLVE(name)                                                                         \
    driver->name = (__typeof__(driver->name))dlsym(library, QUOTED(name));                         \
    if (!driver->name)                                                                             \
        missing = QUOTED(name);
    CUDA_FUNCTIONS(CUDA_RESOLVE)
    if (missing)
        return FAIL(OSP_ERROR_DEVICE, "the NVIDIA driver is too old: it lacks %s", missing);

    /* Within a major version, a driver runs the machine code of any toolkit. */
    int version = 0;
    TRY(cuda_check(driver, driver->cuDriverGetVersion(&version), "cuDriverGetVersion"));
    if (version / 1000 < CUDA_VERSION / 1000)
        return FAIL(OSP_ERROR_DEVICE,
                    "the NVIDIA driver supports CUDA %d.%d, but Overspill was built with CUDA %d; "
                    "update the driver, or rebuild with an older toolkit",
                    version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
    return cuda_check(driver, driver->cuInit(0), "cuInit");
}
