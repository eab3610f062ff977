#include "base/error.h"
#include "cli/bench_options.h"
#include "cli/command.h"
#include "cli/progress.h"

static const struct argp parser = {
    /* With options but no function, a parser hands its input to its first child. */
    .options = (const struct argp_option[]){{0}},
    .args_doc = "[FOLDER]",
    .doc = "Times the optimizer's update from RAM, beside a plain read-modify-write loop. With "
           "FOLDER, also times it from disk, beside the same I/O with no arithmetic. With --device "
           "cuda, times it on the GPU instead, beside a copy there. Updates and limits alternate, "
           "and the pair with the median ratio is shown."
           "\vThe model has 2e8 parameters by default. --host-memory applies to the update from "
           "disk, and defaults to 160MiB: room for whole buffers, and little cache.",
    .children = workload_options,
};

static osp_status run_on_gpu(workload *job, report *out) {
    if (job->folder)
        return FAIL(OSP_ERROR_INPUT,
                    "state on disk is updated by the CPU; leave out FOLDER or --device cuda");
    job->offload = OSP_TIER_DEVICE;
    job->host_memory = NULL;
    adam_figures gpu;
    TRY(bench_adam(job, progress_show, &gpu));
    report_workload(out, job, &gpu.statistics);
    report_section(out, "gpu", "Update on the GPU");
    report_comparison(out, "limit: a copy on the GPU", &gpu.update);
    return OSP_OK;
}

static osp_status run(int argc, char **argv, report *out) {
    workload job = workload_default(200000000);
    job.host_memory = "160MiB";
    command_parse(&parser, argc, argv, &job, out);
    if (job.device == OSP_DEVICE_CUDA)
        return run_on_gpu(&job, out);

    /* The disk goes first, so that a bad folder is refused at once. */
    adam_figures disk = {0}, ram;
    if (job.folder)
        TRY(bench_adam(&job, progress_show, &disk));
    job.offload = OSP_TIER_HOST;
    job.host_memory = NULL;
    TRY(bench_adam(&job, progress_show, &ram));

    report_workload(out, &job, job.folder ? &disk.statistics : &ram.statistics);
    report_section(out, "ram", "Update from RAM");
    report_comparison(out, "limit: read-modify-write loop", &ram.update);
    if (job.folder) {
        report_section(out, "disk", "Update from disk");
        report_number(out, "file_bytes", "file", AS_SIZE,
                      (double)disk.statistics.tiers[OSP_TIER_DISK].held_bytes);
        report_comparison(out, "limit: raw I/O", &disk.update);
    }
    return OSP_OK;
}

const command bench_adam_command = {"adam", "Time the update from RAM, from disk or on a GPU",
                                    .run = run};
