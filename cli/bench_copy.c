#include "base/error.h"
#include "cli/bench_options.h"
#include "cli/command.h"
#include "cli/progress.h"

static const struct argp parser = {
    .options = (const struct argp_option[]){{0}},
    .doc = "Times weights paged from host memory to the GPU, and gradients paged back, beside "
           "plain copies of pinned memory."
           "\vThe model has 5e8 parameters by default, and --device-memory is 256MiB so that "
           "little is cached.",
    .children = model_options,
};

static osp_status run(int argc, char **argv, report *out) {
    workload job = workload_default(500000000);
    job.device = OSP_DEVICE_CUDA;
    job.offload = OSP_TIER_HOST;
    job.device_memory = "256MiB";
    command_parse(&parser, argc, argv, &job, out);
    copy_figures figures;
    TRY(bench_copy(&job, progress_show, &figures));

    report_workload(out, &job, &figures.statistics);
    report_section(out, "upload", "Weights, host to GPU");
    report_comparison(out, "limit: a pinned copy", &figures.upload);
    report_section(out, "download", "Gradients, GPU to host");
    report_comparison(out, "limit: a pinned copy", &figures.download);
    return OSP_OK;
}

const command bench_copy_command = {"copy", "Time paging between host and GPU", .run = run};
