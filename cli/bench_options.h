/* What the benchmark commands share. Each list of children takes a `workload` as its one input. */
#pragma once

#include "bench/bench.h"
#include "cli/report.h"

#include <argp.h>

/* FOLDER and --io. */
extern const struct argp_child disk_options[];

/* The options that shape the model and the engine. */
extern const struct argp_child model_options[];

/* Both, and --device. */
extern const struct argp_child workload_options[];

workload workload_default(uint64_t parameters);

/* Opens the section that says what ran. */
void report_workload(report *out, const workload *job, const osp_statistics *statistics);

void report_comparison(report *out, const char *limit_label, const comparison *pair);
