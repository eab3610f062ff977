/* The CUDA back end, through the public API, on the mock driver. */
#include "swap/cuda_driver.h"
#include "tests/cuda/cuda_paths.h"
#include "tests/cuda/mock_driver.h"
#include "tests/support/caller.h"

#include <cJSON.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>

static mock_controls *mock;
static cuda_driver driver; /* for what PyTorch would do */
static CUcontext context;
static CUdevice handle;
static char warning[ERROR_MESSAGE_BYTES];

static void keep_warning(void *unused, osp_log_level level, const char *line) {
    (void)unused;
    if (level == OSP_LOG_WARNING)
        snprintf(warning, sizeof warning, "%s", line);
}

/* Once a library with its soname is loaded, dlopen answers with that, even beside a real driver. */
static void *load_as_driver(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    cr_assert(library, "%s", dlerror());
    return library;
}

static void load_mock(void) {
    mock = dlsym(load_as_driver(MOCK_DRIVER), "mock_cuda");
    osp_set_logger(keep_warning, NULL);
}

TestSuite(cuda, .init = load_mock);

static osp_status open_engine(const setup *given, osp_engine **engine) {
    osp_options options = given->options;
    options.device = OSP_DEVICE_CUDA;
    osp_config *config = config_of(given);
    osp_status status = osp_open(config, &options, engine);
    osp_config_free(config);
    return status;
}

static void expect_refusal(const char *text) {
    osp_engine *engine;
    EXPECT_ERROR(open_engine(&(setup){0}, &engine), OSP_ERROR_DEVICE, text);
}

static void *allocate_on_gpu(size_t bytes) {
    CUdeviceptr address;
    driver.cuCtxPushCurrent(context);
    cr_assert_eq(driver.cuMemAlloc(&address, bytes), CUDA_SUCCESS);
    driver.cuCtxPopCurrent(&context);
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

static void free_on_gpu(void *memory) {
    driver.cuCtxPushCurrent(context);
    driver.cuMemFree((CUdeviceptr)memory);
    driver.cuCtxPopCurrent(&context);
}

/* As caller_open, with the default stream and a side stream. It leaves no context current. */
static void open_on_gpu(caller *self, setup given) {
    *self = (caller){.given = given};
    if (!given.net.tensors)
        self->given.net = SMALL_MODEL;
    EXPECT_OK(open_engine(&given, &self->engine));
    for (osp_tensor id = 0, added; id < self->given.net.count; id++) {
        const tensor_spec *spec = &self->given.net.tensors[id];
        EXPECT_OK(
            osp_tensor_add(self->engine, spec->dtype, &spec->elements, 1, &spec->role, &added));
        self->gradient_bytes = size_max(self->gradient_bytes, spec->elements * sizeof(float));
    }
    EXPECT_OK(cuda_driver_load(&driver));
    driver.cuDeviceGet(&handle, 0);
    driver.cuDevicePrimaryCtxRetain(&context, handle);
    self->dev = mock->device;
    CUstream side;
    driver.cuCtxPushCurrent(context);
    driver.cuStreamCreate(&side, CU_STREAM_NON_BLOCKING);
    driver.cuCtxPopCurrent(&context);
    self->streams[1] = side;
    for (size_t i = 0; i < STREAMS; i++)
        self->gradients[i] = allocate_on_gpu(self->gradient_bytes);
}

/* The mock aborts here if anything has leaked. */
static void close_on_gpu(caller *self) {
    async_device_finish(self->dev);
    osp_close(self->engine);
    for (size_t i = 0; i < STREAMS; i++)
        free_on_gpu(self->gradients[i]);
    driver.cuCtxPushCurrent(context);
    driver.cuStreamDestroy(self->streams[1]);
    driver.cuCtxPopCurrent(&context);
    driver.cuDevicePrimaryCtxRelease(handle);
    cr_assert_null(mock->device, "the engine has kept the context");
}

/* Returns where the bytes were. */
static osp_statistics expect_bits_of_cpu(setup given) {
    uint64_t digest;
    caller loop;
    open_on_gpu(&loop, given);
    EXPECT_OK(caller_load_and_commit(&loop));
    EXPECT_OK(caller_train(&loop, JOB_STEPS));
    EXPECT_OK(caller_digest(&loop, &digest));
    osp_statistics stats = caller_stats(&loop);
    close_on_gpu(&loop);
    cr_assert_eq(digest,
                 digest_of_job(
                     &(setup){given.net, .accumulation = given.accumulation, .state = given.state}),
                 "floors %d and %d, seed %" PRIu64, given.weights, given.optimizer, mock->seed);
    return stats;
}

/* The test device's least budgets, with slack for the coarser rounding of a GPU's allocations. */
static setup with_floors(osp_tier weights, osp_tier optimizer, int accumulation) {
    setup given = {.accumulation = accumulation, .on_test_device = true};
    given.weights = weights;
    given.optimizer = optimizer;
    return with_slack(given, 64 * KIB, 96 * KIB);
}

Test(cuda, every_tier_gives_the_bits_of_the_cpu) {
    for (osp_tier weights = 0; weights < OSP_TIER_COUNT; weights++)
        for (osp_tier state = 0; state < OSP_TIER_COUNT; state++)
            for (int accumulation = 1; accumulation <= 2; accumulation++, mock->seed++) {
                osp_statistics stats =
                    expect_bits_of_cpu(with_floors(weights, state, accumulation));
                cr_assert(stats.tiers[weights].weight_bytes && stats.tiers[state].state_bytes);
            }
    cr_assert_gt(mock->launches, 0);
}

Test(cuda, compact_state_gives_the_bits_of_the_cpu) {
    for (int accumulation = 1; accumulation <= 2; accumulation++) {
        osp_statistics stats = expect_bits_of_cpu(
            (setup){LARGE_MODEL, .accumulation = accumulation, .state = STATE_INT8});
        cr_assert_gt(stats.tiers[OSP_TIER_DEVICE].state_bytes, 0);
    }
}

Test(cuda, spare_device_memory_caches_everything) {
    osp_statistics stats = expect_bits_of_cpu(
        (setup){LARGE_MODEL, .weights = OSP_TIER_DISK, .optimizer = OSP_TIER_DISK});
    cr_assert_eq(stats.tiers[OSP_TIER_HOST].state_bytes + stats.tiers[OSP_TIER_DISK].state_bytes,
                 0);
}

Test(cuda, failed_registration_is_only_slower) {
    mock->pin_fails = true;
    expect_bits_of_cpu(with_floors(OSP_TIER_HOST, OSP_TIER_DISK, 1));
    cr_assert(strstr(warning, "could not be pinned") && strstr(warning, "cuMemHostRegister"));
}

Test(cuda, an_old_driver_is_refused) {
    mock->version = 11080;
    expect_refusal("supports CUDA 11.8");
}

Test(cuda, an_older_minor_version_will_do) {
    mock->version = CUDA_VERSION / 1000 * 1000;
    expect_bits_of_cpu((setup){0});
}

Test(cuda, a_gpu_without_kernels_is_refused) {
    mock->lacks_kernel_image = true;
    expect_refusal("do not load on GPU 0");
}

Test(cuda, a_gpu_that_does_not_exist_is_refused) {
    osp_engine *engine;
    EXPECT_ERROR(open_engine(&(setup){.options.device_index = 3}, &engine), OSP_ERROR_DEVICE,
                 "there is no GPU 3");
}

Test(cuda, running_out_of_memory_names_the_setting) {
    mock->memory_bytes = 8 * MIB;
    caller loop;
    open_on_gpu(&loop, (setup){0});
    uint64_t free_bytes;
    EXPECT_OK(loop.dev->ops->available(loop.dev, &free_bytes));
    void *activations = allocate_on_gpu(free_bytes);
    EXPECT_ERROR(caller_load(&loop), OSP_ERROR_MEMORY, "device_memory");
    EXPECT_ERROR(osp_commit(loop.engine), OSP_ERROR_BUDGET, "of device memory");
    free_on_gpu(activations);
    EXPECT_OK(caller_load_and_commit(&loop));
    EXPECT_OK(caller_train(&loop, 1));
    close_on_gpu(&loop);
}

Test(cuda, a_gradient_in_host_memory_is_refused) {
    static float on_host[1];
    caller loop;
    open_on_gpu(&loop, (setup){0});
    EXPECT_OK(caller_load_and_commit(&loop));
    EXPECT_ERROR(osp_grad_add(loop.engine, 1, on_host, NULL), OSP_ERROR_INPUT,
                 "not in the memory of the engine's GPU");
    EXPECT_OK(caller_train(&loop, 1));
    close_on_gpu(&loop);
}

Test(cuda, an_error_while_opening_leaks_nothing) {
    osp_engine *engine;
    uint64_t calls = 1;
    for (mock->calls_left = calls; open_engine(&(setup){0}, &engine); mock->calls_left = ++calls)
        cr_assert(!mock->device && strstr(osp_last_error(), "illegal memory access"));
    osp_close(engine);
}

Test(cuda, an_error_mid_step_is_clear_and_sticks) {
    setup placements[] = {{.accumulation = 1}, with_floors(OSP_TIER_HOST, OSP_TIER_DISK, 1)};
    for (uint64_t calls = 1; calls < 400; calls += 1 + calls / 40, mock->seed++) {
        caller loop;
        open_on_gpu(&loop, placements[mock->seed % 2]);
        EXPECT_OK(caller_load_and_commit(&loop));
        mock->calls_left = calls;
        EXPECT_ERROR(caller_train(&loop, 100), OSP_ERROR_DEVICE, "illegal memory access");
        EXPECT_ERROR(osp_step(loop.engine, GROUPS, 2, NULL), OSP_ERROR_DEVICE, "CUDA error 700");
        close_on_gpu(&loop);
    }
}

Test(cuda_driver, a_missing_driver_is_named) {
    if (dlopen("libcuda.so.1", RTLD_NOW))
        cr_skip_test("this machine has a driver");
    expect_refusal("no NVIDIA driver");
}

Test(cuda_driver, a_missing_symbol_is_named) {
    load_as_driver(EMPTY_DRIVER);
    expect_refusal("too old: it lacks cu");
}

Test(cuda_driver, the_toolkits_stub_has_every_symbol) {
    if (!dlopen(STUB_DRIVER, RTLD_NOW))
        cr_skip_test("%s", dlerror());
    /* The first call, which the stub refuses, comes after the last lookup. */
    expect_refusal("in cuDriverGetVersion");
}

/* Each of these would make the GPU's bits differ from the CPU's. An add, sub or mul that names no
 * rounding mode may be fused later, by ptxas. */
Test(cuda_kernels, every_float_instruction_rounds_correctly) {
    FILE *ptx = fopen(KERNELS_PTX, "re");
    cr_assert(ptx);
    int checked = 0;
    for (char word[256]; fscanf(ptx, "%255s", word) == 1;) {
        if (word[0] == '.' || (!strstr(word, ".f32") && !strstr(word, ".f64")))
            continue;
        cr_assert(!strstr(word, "fma.") && !strstr(word, "mad.") && !strstr(word, ".ftz"), "%s",
                  word);
        static const char *const arithmetic[] = {"add.", "sub.", "mul.", "div.", "sqrt.", "rcp."};
        for (size_t i = 0; i < LENGTH(arithmetic); i++)
            if (strstr(word, arithmetic[i])) {
                cr_assert(strstr(word, ".rn."), "%s", word);
                checked++;
            }
    }
    fclose(ptx);
    cr_assert_gt(checked, 0);
}

/* ---- The command's benchmarks. Their timings mean nothing here. ---- */

/* Returns the number at `key` in `section` of the report. */
static double bench(const char *arguments, const char *section, const char *key) {
    char line[4096], text[4096] = "";
    /* AddressSanitizer objects to any library that is loaded before it. */
    snprintf(line, sizeof line,
             "ASAN_OPTIONS=verify_asan_link_order=0 LD_PRELOAD='%s' '%s' bench %s --json",
             MOCK_DRIVER, COMMAND, arguments);
    FILE *output = popen(line, "r");
    cr_assert(output);
    cr_assert_gt(fread(text, 1, sizeof text - 1, output), 0, "%s", line);
    cr_assert_eq(pclose(output), 0, "%s", line);
    cJSON *report = cJSON_Parse(text);
    double number =
        cJSON_GetNumberValue(cJSON_GetObjectItem(cJSON_GetObjectItem(report, section), key));
    cJSON_Delete(report);
    return number;
}

Test(cuda_bench, copy_pages_most_of_the_model_each_way) {
    const char *arguments = "copy --params 1e6 --device-memory 640KiB";
    cr_assert_gt(bench(arguments, "upload", "read_bytes"), 1.5e6);
    cr_assert_gt(bench(arguments, "download", "read_bytes"), 1.5e6);
}

Test(cuda_bench, adam_runs_on_the_device) {
    cr_assert_gt(bench("adam --device cuda --params 1e5", "gpu", "share_of_limit"), 0);
}

#define STEP "step --device cuda --params 2e5 --dtype fp16 --accumulate 2 --steps 1 "

Test(cuda_bench, steps_train_alike_on_device_and_host) {
    double loss = bench(STEP "--offload none", "run", "last_loss");
    cr_assert_eq(loss, bench(STEP "--offload cpu --device-memory 1MiB", "run", "last_loss"));
    /* The weights start uniform within 1/16 of zero. */
    double first_loss = 1.0 / 16 / 16 / 6;
    cr_assert(loss < 0.95 * first_loss && loss > 0.8 * first_loss, "%g", loss);
}
