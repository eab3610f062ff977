/* Short-lived threads that share out one piece of work among themselves. */
#pragma once

#include <stddef.h>

/* Runs `work` on at most `threads` threads, the caller's among them, and waits for all. If a thread
 * is refused there are fewer, so each must go on until nothing is left. */
void crew_run(void *(*work)(void *context), void *context, size_t threads);
