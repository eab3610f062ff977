/* What Criterion needs to run under the sanitizers, and to fail when they find something. */
#include <criterion/criterion.h>
#include <criterion/hooks.h>
#include <stdlib.h>

#define HOOK __attribute__((visibility("default")))

HOOK const char *__asan_default_options(void);
HOOK const char *__tsan_default_options(void);
HOOK const char *__tsan_default_suppressions(void);
HOOK const char *__ubsan_default_options(void);

/* Criterion ignores the exit status of a test that has passed, so a leak must end in a signal. */
const char *__asan_default_options(void) {
    return "abort_on_error=1";
}

/* Mapping the shadow of every small buffer anew took a quarter of the suite's time. */
const char *__tsan_default_options(void) {
    return "halt_on_error=1:abort_on_error=1:clear_shadow_mmap_threshold=1048576";
}

/* liburing maps its rings by raw system calls, so TSan takes a new ring for one that is gone. */
const char *__tsan_default_suppressions(void) {
    return "race:liburing.h\n";
}

const char *__ubsan_default_options(void) {
    return "halt_on_error=1:abort_on_error=1:print_stacktrace=1";
}

/* Criterion's runner loses some of its timers. Tests run in other processes, which are checked. */
static bool is_runner;

ReportHook(POST_ALL)(struct criterion_global_stats *stats) {
    (void)stats;
    is_runner = true;
}

HOOK int __lsan_is_turned_off(void);

int __lsan_is_turned_off(void) {
    return is_runner;
}

#if defined(__SANITIZE_THREAD__) && defined(__x86_64__)
/* Criterion maps its arenas at 0x200000000000 + (rand_r() << 24), nearly all of which TSan keeps
 * for itself. This steers them to just above 0x550000000000, which it leaves to the program. */
HOOK int rand_r(unsigned *seed) {
    return 0x350000 + (int)(++*seed % 0x1000);
}
#endif
