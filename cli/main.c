#include "cli/command.h"
#include "cli/progress.h"

#include <stdlib.h>

static const command bench = {
    .name = "bench",
    .summary = "Measure the engine beside this machine's limits",
    .subcommands = (const command *const[]){&bench_io_command, &bench_copy_command,
                                            &bench_adam_command, &bench_step_command, NULL},
};

static const command overspill = {
    .name = "overspill",
    .summary = "Train models larger than memory by paging them to RAM and NVMe"
               "\vThe exit status is 0 on success, 2 for bad input and 1 for a failure.",
    .subcommands =
        (const command *const[]){&plan_command, &info_command, &bench, &checkpoint_command, NULL},
};

static void print_warning(void *context, osp_log_level level, const char *line) {
    (void)context;
    if (level != OSP_LOG_WARNING)
        return;
    progress_clear();
    fprintf(stderr, "overspill: warning: %s\n", line);
}

/* cJSON would silently leave out whatever it could not allocate. */
static void *allocate_or_exit(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) {
        fputs("overspill: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return memory;
}

int main(int argc, char **argv) {
    argp_program_version = "overspill " OSP_VERSION;
    cJSON_InitHooks(&(cJSON_Hooks){allocate_or_exit, free});
    osp_set_logger(print_warning, NULL);
    return command_main(&overspill, argc, argv);
}
