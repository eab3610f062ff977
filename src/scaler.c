#include "src/scaler.h"

#include "base/error.h"

#include <math.h>

scaler scaler_start(const scaler_settings *settings) {
    return (scaler){*settings, settings->initial_scale, settings->hysteresis, 0};
}

static osp_status shrink(scaler *self) {
    self->clean_steps = 0;
    if (self->credit > 1) {
        self->credit--;
        return OSP_OK;
    }
    if (self->scale <= self->settings.min_scale)
        return FAIL(OSP_ERROR_DIVERGED,
                    "gradients overflow even at the least loss scale (fp16.min_loss_scale is %g), "
                    "so the model has probably diverged; lower the learning rate, or use bf16",
                    self->settings.min_scale);
    self->scale = fmax(self->scale / 2, self->settings.min_scale);
    return OSP_OK;
}

osp_status scaler_update(scaler *self, bool overflow) {
    if (!self->settings.dynamic)
        return OSP_OK;
    if (overflow)
        return shrink(self);
    bool grows = self->clean_steps > 0 && self->clean_steps % self->settings.window == 0;
    if (grows)
        self->scale *= 2;
    if (grows || self->settings.consecutive_hysteresis)
        self->credit = self->settings.hysteresis;
    self->clean_steps++;
    return OSP_OK;
}
