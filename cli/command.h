/* The tree of commands, and what all of them share: --json, --help and the exit status. */
#pragma once

#include "cli/report.h"

#include <argp.h>
#include <overspill/overspill.h>

enum {
    EXIT_BAD_INPUT = 2
};

typedef struct command command;

/* A command either runs or has subcommands. */
struct command {
    const char *name, *summary;
    /* Calls command_parse, does the work, and fills in `out`. */
    osp_status (*run)(int argc, char **argv, report *out);
    const command *const *subcommands; /* ends with NULL */
};

extern const command plan_command, info_command, checkpoint_command;
extern const command bench_io_command, bench_copy_command, bench_adam_command, bench_step_command;

/* Runs the command that the arguments name, and returns the exit status. */
int command_main(const command *root, int argc, char **argv);

/* Parses a command's own arguments into `input`. Exits after --help or a bad argument. */
void command_parse(const struct argp *parser, int argc, char **argv, void *input, report *out);
