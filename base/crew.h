/* Threads that share out one piece of work with the caller's: those of the application's pool, or
 * else short-lived ones. */
#pragma once

#include <stddef.h>

/* Runs `work` on at most `threads` threads, in the default floating-point modes, and waits for all.
 * There are fewer if the `bytes` that it moves would not repay them, or if the system refuses some,
 * so each must go on until nothing is left. */
void crew_run(void (*work)(void *context), void *context, size_t threads, size_t bytes);
