#include "base/error.h"
#include "base/size.h"
#include "cli/arguments.h"
#include "cli/bench_options.h"
#include "cli/command.h"
#include "cli/progress.h"

#include <inttypes.h>
#include <math.h>

enum {
    OPTION_SIZE = 256
};

typedef struct {
    workload job;
    uint64_t file_bytes;
} io_arguments;

static error_t parse(int key, char *text, struct argp_state *state) {
    io_arguments *arguments = state->input;
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = &arguments->job;
    else if (key == OPTION_SIZE)
        arguments->file_bytes = argument_size(state, "--size", text);
    else if (key == ARGP_KEY_END && !arguments->job.folder)
        argp_error(state, "FOLDER is missing");
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

static const struct argp_option options[] = {
    {"size", OPTION_SIZE, "SIZE", .doc = "Size of the test file (default: 2GiB)"},
    {0},
};

static const struct argp parser = {
    options,
    parse,
    "FOLDER",
    "Reads and writes a file in FOLDER as the update does, with each block size and queue depth, "
    "and prints an \"aio\" section for the config: the default, unless the fastest setting beats "
    "it by over 5% when both are measured again.",
    .children = disk_options,
};

static void print_table(const io_figures *figures) {
    printf("  %-12s", "queue depth");
    for (size_t column = 0; column < SWEEP_BLOCK_SIZES; column++)
        printf("%9s", SIZE_TEXT(figures->trials[0][column].block_bytes));
    for (size_t row = 0; row < figures->depth_count; row++) {
        printf("\n  %-12" PRIu64, figures->trials[row][0].queue_depth);
        for (size_t column = 0; column < SWEEP_BLOCK_SIZES; column++)
            printf("%9.2f", figures->trials[row][column].rate / 1e9);
    }
    putchar('\n');
}

static cJSON *add_setting(cJSON *object, const io_trial *trial) {
    cJSON_AddNumberToObject(object, "block_size", (double)trial->block_bytes);
    cJSON_AddNumberToObject(object, "queue_depth", (double)trial->queue_depth);
    return object;
}

static void add_trials(cJSON *list, const io_figures *figures) {
    for (size_t row = 0; row < figures->depth_count; row++) {
        for (size_t column = 0; column < SWEEP_BLOCK_SIZES; column++) {
            const io_trial *trial = &figures->trials[row][column];
            cJSON *entry = add_setting(cJSON_CreateObject(), trial);
            cJSON_AddNumberToObject(entry, "bytes_per_second", trial->rate);
            cJSON_AddItemToArray(list, entry);
        }
    }
}

static void report_figures(report *out, const char *folder, const io_figures *figures) {
    report_section(out, "job", "Job");
    report_word(out, "folder", "folder", folder);
    report_number(out, "file_bytes", "file", AS_SIZE, (double)figures->file_bytes);
    report_word(out, "io", "I/O", figures->io);

    report_section(out, "sweep", "GB/s read and written, by block size");
    if (out->json)
        add_trials(cJSON_AddArrayToObject(out->section, "trials"), figures);
    else
        print_table(figures);

    const io_trial *standard = &figures->standard, *advised = &figures->advised;
    double limit = fmax(standard->rate, figures->best.rate);
    report_section(out, "default", "Default settings");
    report_number(out, "block_size", "block size", AS_SIZE, (double)standard->block_bytes);
    report_number(out, "queue_depth", "queue depth", AS_COUNT, (double)standard->queue_depth);
    report_number(out, "bytes_per_second", "rate", AS_RATE, standard->rate);
    report_number(out, "limit_bytes_per_second", "limit: the best settings", AS_RATE, limit);
    report_number(out, "share_of_limit", "share of the limit", AS_SHARE, standard->rate / limit);

    report_section(out, "aio", "Advised settings, for the config");
    if (out->json)
        add_setting(out->section, advised);
    else
        printf("  \"aio\": {\"block_size\": %" PRIu64 ", \"queue_depth\": %" PRIu64 "}\n",
               advised->block_bytes, advised->queue_depth);
}

static osp_status run(int argc, char **argv, report *out) {
    io_arguments arguments = {.file_bytes = 2 * GIB};
    command_parse(&parser, argc, argv, &arguments, out);
    const workload *job = &arguments.job;
    io_figures figures;
    TRY(bench_io(job->folder, arguments.file_bytes, job->io, progress_show, &figures));
    report_figures(out, job->folder, &figures);
    return OSP_OK;
}

const command bench_io_command = {"io", "Find the best aio settings for a folder", .run = run};
