#include "cli/arguments.h"
#include "cli/command.h"
#include "cli/progress.h"
#include "src/checkpoint/offline.h"

#include <stdio.h>

#define WHICH                                                                                      \
    "\vCHECKPOINT is the folder of one tag, or the folder above it, for the tag in its `latest` "  \
    "file."

enum {
    OPTION_TAG = 't',
    OPTION_DTYPE = 'd',
    OPTION_SHARD_SIZE = 's',
};

static const char *const dtype_names[] = {"fp32", "bf16", "fp16", NULL};

typedef struct {
    const char *folders[2], *tag;
    unsigned folder_count;
    osp_checkpoint_options options;
} request;

static error_t parse(int key, char *text, struct argp_state *state) {
    request *self = state->input;
    if (key == OPTION_TAG) {
        self->tag = text;
    } else if (key == OPTION_DTYPE) {
        self->options.convert = true;
        self->options.dtype = (osp_dtype)argument_word(state, "--dtype", text, dtype_names);
    } else if (key == OPTION_SHARD_SIZE) {
        self->options.file_bytes = argument_size(state, "--shard-size", text);
    } else if (key == ARGP_KEY_ARG && state->arg_num < self->folder_count && text[0]) {
        self->folders[state->arg_num] = text;
    } else if (key == ARGP_KEY_END && state->arg_num < self->folder_count) {
        argp_error(state, "name %s",
                   state->arg_num ? "the folder to write" : "the checkpoint's folder");
    } else {
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static const struct argp_option export_options[] = {
    {"dtype", OPTION_DTYPE, "TYPE",
     .doc = "fp32 (the master weights), bf16 or fp16; by default each tensor's own"},
    {"shard-size", OPTION_SHARD_SIZE, "SIZE", .doc = "The most in one file (default 5GB)"},
    {"tag", OPTION_TAG, "TAG", .doc = "The tag within CHECKPOINT"},
    {0},
};

static const struct argp_option *const tag_option = &export_options[2];

static void show_progress(void *context, const char *stage, double fraction) {
    (void)context;
    progress_show(stage, fraction);
}

static void report_contents(report *out, const checkpoint *saved) {
    const manifest *contents = &saved->contents;
    uint64_t bytes = 0, tensors = 0, elements = 0, trained = 0;
    for (size_t i = 0; i < contents->shard_count; i++)
        bytes += contents->shards[i].bytes;
    for (const saved_tensor *t = contents->tensors; t < contents->tensors + contents->count; t++) {
        tensors += t->original == t;
        elements += t->extents.elements;
        trained += t->updates > 0 ? t->extents.elements : 0;
    }
    report_section(out, "checkpoint", "Checkpoint");
    report_word(out, "folder", "folder", saved->folder.text);
    report_number(out, "version", "format version", AS_COUNT, (double)contents->version);
    report_number(out, "ranks", "ranks that wrote it", AS_COUNT, (double)contents->shard_count);
    report_number(out, "bytes", "size", AS_SIZE, (double)bytes);
    report_number(out, "tensors", "tensors", AS_COUNT, (double)tensors);
    report_number(out, "parameters", "parameters", AS_COUNT, (double)elements);
    report_number(out, "trained_parameters", "of them updated", AS_COUNT, (double)trained);
    report_number(out, "applied_steps", "steps applied", AS_COUNT, (double)contents->applied_steps);
    report_number(out, "skipped_steps", "steps skipped", AS_COUNT, (double)contents->skipped_steps);
    if (contents->has_scaler)
        report_number(out, "loss_scale", "loss scale", AS_REAL, contents->loss_scale);
    report_word(out, "frozen_tensors", "frozen tensors",
                contents->skips_frozen ? "left out" : "included");
}

typedef osp_status (*action)(checkpoint *saved, const request *asked, report *out);

static osp_status run_on_checkpoint(const struct argp *parser, unsigned folders, action act,
                                    int argc, char **argv, report *out) {
    request asked = {.folder_count = folders,
                     .options = {.progress = show_progress, .file_bytes = 5000000000}};
    command_parse(parser, argc, argv, &asked, out);
    checkpoint saved;
    osp_status status = checkpoint_open(&saved, asked.folders[0], asked.tag);
    if (status == OSP_OK)
        status = act(&saved, &asked, out);
    checkpoint_close(&saved);
    /* Here a damaged checkpoint is bad input, not a failure of ours. */
    return status == OSP_ERROR_CORRUPT ? OSP_ERROR_INPUT : status;
}

static osp_status inspect(checkpoint *saved, const request *asked, report *out) {
    (void)asked;
    const shard *opened;
    for (size_t i = 0; i < saved->contents.shard_count; i++) {
        TRY(checkpoint_shard(saved, i, &opened));
        shard_close(&saved->shards[i]);
    }
    report_contents(out, saved);
    report_section(out, "tensors", "Tensors");
    for (size_t i = 0; i < saved->contents.count; i++) {
        const saved_tensor *t = &saved->contents.tensors[i];
        char about[ERROR_MESSAGE_BYTES];
        if (t->original == t)
            snprintf(about, sizeof about, "%s %s",
                     t->dtype == OSP_BYTES ? "bytes" : dtype_names[t->dtype],
                     shape_format(&t->extents).text);
        else
            snprintf(about, sizeof about, "tied to %s", t->original->name);
        report_word(out, t->name, t->name, about);
    }
    return OSP_OK;
}

static osp_status verify(checkpoint *saved, const request *asked, report *out) {
    TRY(checkpoint_verify(saved, &asked->options));
    progress_clear();
    report_contents(out, saved);
    report_word(out, "checksums", "checksums", "all match");
    return OSP_OK;
}

static osp_status export(checkpoint *saved, const request *asked, report *out) {
    TRY(checkpoint_export(saved, path_join(asked->folders[1], "model.safetensors").text,
                          &asked->options));
    progress_clear();
    report_contents(out, saved);
    report_word(out, "exported_to", "exported to", asked->folders[1]);
    return OSP_OK;
}

static osp_status run_inspect(int argc, char **argv, report *out) {
    struct argp parser = {tag_option, parse, "CHECKPOINT",
                          .doc = "Lists what a checkpoint holds." WHICH};
    return run_on_checkpoint(&parser, 1, inspect, argc, argv, out);
}

static osp_status run_verify(int argc, char **argv, report *out) {
    struct argp parser = {tag_option, parse, "CHECKPOINT",
                          .doc = "Reads a whole checkpoint and checks every checksum." WHICH};
    return run_on_checkpoint(&parser, 1, verify, argc, argv, out);
}

static osp_status run_export(int argc, char **argv, report *out) {
    struct argp parser = {export_options, parse, "CHECKPOINT FOLDER",
                          .doc = "Writes a checkpoint's weights to FOLDER, as safetensors that "
                                 "from_pretrained loads." WHICH};
    return run_on_checkpoint(&parser, 2, export, argc, argv, out);
}

static const command inspect_command = {"inspect", "List what it holds", .run = run_inspect};
static const command verify_command = {"verify", "Check every byte", .run = run_verify};
static const command export_command = {"export", "Write its weights for from_pretrained",
                                       .run = run_export};

const command checkpoint_command = {
    .name = "checkpoint",
    .summary = "Inspect, verify or export a checkpoint",
    .subcommands =
        (const command *const[]){&inspect_command, &verify_command, &export_command, NULL},
};
