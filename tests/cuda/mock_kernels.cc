/* kernels/cuda.cu as plain C++. A block's threads are coroutines that meet at each barrier. */
extern "C" {
#include "tests/cuda/mock_driver.h"
}

#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static

static struct { unsigned x; } blockIdx, threadIdx;

static void __syncthreads();

#include "kernels/cuda.cu"

static struct {
    ucontext_t context;
    bool finished;
    char stack[64 * 1024];
} coroutines[BLOCK_ELEMENTS];

static ucontext_t scheduler;
static const mock_kernel *running;
static const void *running_task;

static void __syncthreads() {
    swapcontext(&coroutines[threadIdx.x].context, &scheduler);
}

static void run_thread() {
    running->thread(running_task);
    coroutines[threadIdx.x].finished = true;
}

/* Runs a thread to its next barrier, and returns whether it ended instead. */
static bool resume(unsigned thread, bool start) {
    auto &own = coroutines[thread];
    threadIdx.x = thread;
    if (start) {
        own.finished = false;
        getcontext(&own.context);
        own.context.uc_stack = {own.stack, 0, sizeof own.stack};
        own.context.uc_link = &scheduler;
        makecontext(&own.context, run_thread, 0);
    }
    swapcontext(&scheduler, &own.context);
    return own.finished;
}

static void run_block(unsigned threads) {
    bool finished = resume(0, true);
    /* Coroutines are slow, and a kernel with no barrier needs none. */
    for (unsigned thread = 1; finished && thread < threads; thread++) {
        threadIdx.x = thread;
        running->thread(running_task);
    }
    for (bool start = true; !finished; start = false) {
        finished = !start && resume(0, false);
        for (unsigned thread = 1; thread < threads; thread++)
            if (resume(thread, start) != finished)
                __builtin_trap(); /* every thread of a block must reach every barrier */
    }
}

void mock_kernel_run(const mock_kernel *kernel, unsigned blocks, unsigned threads,
                     const void *task) {
    running = kernel;
    running_task = task;
    /* Backwards, since blocks have no order. */
    for (blockIdx.x = blocks; blockIdx.x-- > 0;)
        run_block(threads);
}

template <typename Task, void (*kernel)(Task)> static mock_kernel entry(const char *name) {
    return {name, sizeof(Task), [](const void *task) { kernel(*(const Task *)task); }};
}

#define KERNEL(name, task) entry<task##_task, overspill_##name>("overspill_" #name)

const mock_kernel *mock_kernel_find(const char *name) {
    static const mock_kernel kernels[] = {KERNEL(adam, adam), KERNEL(compact_adam, adam),
                                          KERNEL(accumulate, accumulate), KERNEL(combine, combine)};
    for (const mock_kernel &kernel : kernels)
        if (strcmp(kernel.name, name) == 0)
            return &kernel;
    return nullptr;
}
