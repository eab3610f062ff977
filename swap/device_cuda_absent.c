/* Stands in for device_cuda.c in a build without the CUDA toolkit. */
#include "swap/device.h"

#include "base/error.h"

osp_status device_open_cuda(int index, device **opened) {
    (void)opened;
    return FAIL(OSP_ERROR_UNSUPPORTED,
                "GPU %d cannot be used, since Overspill was built without CUDA: put nvcc on PATH "
                "and install it again, or hide the GPU with CUDA_VISIBLE_DEVICES=",
                index);
}
