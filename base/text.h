#pragma once

/* New text, which the caller frees; NULL without memory. */
__attribute__((format(printf, 1, 2))) char *text_format(const char *format, ...);
