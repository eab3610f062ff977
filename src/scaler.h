/* The loss scale, with DeepSpeed's rules for changing it. */
#pragma once

#include "src/config.h"

typedef struct {
    scaler_settings settings;
    double scale;
    int64_t credit;      /* overflows to go before the scale is halved */
    int64_t clean_steps; /* since the last overflow */
} scaler;

scaler scaler_start(const scaler_settings *settings);

/* Fails with OSP_ERROR_DIVERGED on an overflow that no smaller scale is left to cure. */
osp_status scaler_update(scaler *self, bool overflow);
