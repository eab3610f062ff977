/* Results must not depend on the rounding and denormal modes of a thread that is not ours. */
#pragma once

#include <fenv.h>

/* Returns the thread's own modes, for fesetenv to bring back. */
static inline fenv_t enter_default_arithmetic(void) {
    fenv_t own;
    fegetenv(&own);
    fesetenv(FE_DFL_ENV);
    return own;
}
