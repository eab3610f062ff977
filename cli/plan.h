/* The parts of `overspill plan`. */
#pragma once

#include "cli/report.h"

#include <overspill/overspill.h>

/* A job and a machine. Zero is a default, or this machine's own figure. */
typedef struct {
    const char *model;
    uint64_t parameters, lora_rank, tokens, accumulation_steps, ranks, nodes;
    uint64_t gpu_bytes, ram_bytes, disk_bytes, cores; /* of one GPU, and of one node */
    double disk_rate, flops;
} plan_question;

/* What the config means. */
osp_status plan_report_config(report *out, const osp_config *config);

/* What becomes of each of its keys. */
void plan_report_config_keys(report *out, const osp_config *config);

/* Where the job's bytes would live, and how fast it would run. */
osp_status plan_report_job(report *out, const osp_config *config, const plan_question *asked);

/* The table of keys, as the manual prints it. */
void plan_report_keys(report *out);
