#include "cli/job.h"

/* How often a CPU's two passes go over the weights' bytes, fresh gradient pages included. */
#define CPU_SWEEPS 18
/* Of its raw rate, over a phase: the queue runs dry at each end. */
#define DISK_EFFICIENCY 0.9

/* Within a phase everything overlaps, so the slowest part is its time. */
static pace phase_pace(const planned_job *job, step_phase phase) {
    const target_machine *on = &job->machine;
    const forecast *expected = &job->expected;
    double passes = (double)job->training.accumulation_steps;
    bool recomputes = job->needs_checkpoints || job->training.cpu_checkpointing;
    /* In forward passes. A frozen weight saves the product that would be its gradient. */
    double both = 2 + job->trained / job->parameters + recomputes;
    double work = phase == PHASE_UPDATE ? 1 : passes * both - 1;
    double active = outline_active_parameters(&job->model);
    double compute = work * 2 * active * (double)job->tokens / on->flops;
    double adam = phase == PHASE_UPDATE ? (double)expected->host_update_bytes / on->memory_rate : 0;
    if (on->share.device_is_host)
        compute += adam + work / 3 * CPU_SWEEPS * active *
                              (double)dtype_bytes(job->training.dtype) / on->memory_rate;
    const pace parts[] = {
        {compute, "compute"},
        {adam, "the update on the CPU"},
        {(double)expected->disk_bytes[phase] / on->disk_rate / DISK_EFFICIENCY, "the disk"},
        {(double)expected->copied_bytes[phase] / on->copy_rate, "copies to and from the GPU"},
    };
    pace slowest = parts[0];
    for (size_t i = 1; i < LENGTH(parts); i++)
        slowest = parts[i].seconds > slowest.seconds ? parts[i] : slowest;
    return slowest;
}

pace job_pace(const planned_job *job) {
    pace update = phase_pace(job, PHASE_UPDATE), rest = phase_pace(job, PHASE_REST);
    return (pace){update.seconds + rest.seconds,
                  (update.seconds > rest.seconds ? update : rest).bottleneck};
}
