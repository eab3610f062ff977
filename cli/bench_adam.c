#include "base/error.h"
#include "cli/bench_options.h"
#include "cli/command.h"
#include "cli/progress.h"

static const struct argp parser = {
    /* With options but no function, a parser hands its input to its first child. */
    .options = (const struct argp_option[]){{0}},
    .args_doc = "[FOLDER]",
    .doc = "Times the optimizer's update from RAM, beside a plain read-modify-write loop. With "
           "FOLDER, also times it from disk, beside the same I/O with no arithmetic."
           "\vThe model has 2e8 parameters by default. --host-memory applies to the update from "
           "disk, and defaults to 128MiB so that little is cached.",
    .children = workload_options,
};

static void report_update(report *out, const char *limit_label, const adam_figures *figures) {
    report_number(out, "seconds", "time", AS_TIME, figures->seconds);
    report_number(out, "read_bytes", "read", AS_SIZE, (double)figures->read_bytes);
    report_number(out, "written_bytes", "written", AS_SIZE, (double)figures->written_bytes);
    report_number(out, "bytes_per_second", "rate", AS_RATE, figures->rate);
    report_number(out, "limit_bytes_per_second", limit_label, AS_RATE, figures->limit_rate);
    report_number(out, "share_of_limit", "share of the limit", AS_SHARE,
                  figures->rate / figures->limit_rate);
}

static osp_status run(int argc, char **argv, report *out) {
    workload job = workload_default(200000000);
    job.host_memory = "128MiB";
    command_parse(&parser, argc, argv, &job, out);

    /* The disk goes first, so that a bad folder is refused at once. */
    adam_figures disk = {0}, ram;
    if (job.folder)
        TRY(bench_adam(&job, progress_show, &disk));
    job.offload = OSP_TIER_HOST;
    job.host_memory = NULL;
    TRY(bench_adam(&job, progress_show, &ram));

    report_workload(out, &job, job.folder ? &disk.statistics : &ram.statistics);
    report_section(out, "ram", "Update from RAM");
    report_update(out, "limit: read-modify-write loop", &ram);
    if (job.folder) {
        report_section(out, "disk", "Update from disk");
        report_number(out, "file_bytes", "file", AS_SIZE,
                      (double)disk.statistics.tiers[OSP_TIER_DISK].held_bytes);
        report_update(out, "limit: raw I/O", &disk);
    }
    return OSP_OK;
}

const command bench_adam_command = {"adam", "Time the update from RAM and from disk", .run = run};
