#pragma once

#include <overspill/overspill.h>

/* For the thread that called the library only: the logger may need locks that it holds. */
__attribute__((format(printf, 2, 3))) void log_line(osp_log_level level, const char *format, ...);
