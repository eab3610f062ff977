/* The parts of `overspill plan`. */
#pragma once

#include "cli/report.h"

#include <overspill/overspill.h>

/* What the config means, and what becomes of each of its keys. */
osp_status plan_report_config(report *out, const osp_config *config);

/* The table of keys, as the manual prints it. */
void plan_report_keys(report *out);
