/* A progress bar on stderr, shown only where that is a terminal. */
#pragma once

void progress_show(const char *stage, double fraction);

/* Call before printing anything else. */
void progress_clear(void);
