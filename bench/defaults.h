/* The settings that the engine chooses on this machine where a config is silent. */
#pragma once

#include "base/size.h"
#include "swap/machine.h"
#include "swap/plan.h"

static inline lane_shape default_lanes(void) {
    swap_settings settings = {.optimizer.floor = OSP_TIER_DISK};
    plan_machine machine = {
        .page_bytes = IO_ALIGNMENT, .device_is_host = true, .cores = machine_choose_site(-1).cores};
    return plan_lanes(&settings, &machine, UINT64_MAX);
}
