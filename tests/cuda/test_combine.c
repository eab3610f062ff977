/* The CUDA combine kernel, as the mock driver runs it. */
#include "swap/ordering.h"
#include "tests/cuda/cuda_paths.h"
#include "tests/kernels/combine_cases.h"
#include "tests/support/expect.h"

#include <dlfcn.h>

static void *event;

static void run_on_device(const void *context, const combine_task *task, size_t in_bytes) {
    device *dev = (device *)context;
    size_t out_bytes = wire_bytes(task->out_format, task->elements);
    combine_task there = *task;
    void *in;
    EXPECT_OK(dev->ops->allocate(dev, in_bytes + 1, &in));
    EXPECT_OK(dev->ops->allocate(dev, out_bytes, &there.out));
    there.in = in;
    if (in_bytes > 0)
        EXPECT_OK(dev->ops->upload(dev, in, task->in, in_bytes));
    EXPECT_OK(dev->ops->upload(dev, there.out, task->out, out_bytes));
    EXPECT_OK(order_host_after(dev, event, dev->upload_stream));
    EXPECT_OK(dev->ops->combine(dev, dev->exchange_stream, &there));
    EXPECT_OK(order_host_after(dev, event, dev->exchange_stream));
    EXPECT_OK(dev->ops->download(dev, task->out, there.out, out_bytes));
    EXPECT_OK(order_host_after(dev, event, dev->download_stream));
    dev->ops->deallocate(dev, in, in_bytes + 1);
    dev->ops->deallocate(dev, there.out, out_bytes);
}

Test(cuda_kernels, combine_matches_the_reference) {
    cr_assert(dlopen(MOCK_DRIVER, RTLD_NOW), "%s", dlerror());
    device *dev;
    EXPECT_OK(device_open_cuda(0, &dev));
    EXPECT_OK(order_event_create(dev, &event));
    expect_combine_is_right(run_on_device, dev);
    order_event_destroy(dev, &event);
    dev->ops->close(dev);
}
