#include "cli/command.h"

#include "cli/progress.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_SUBCOMMANDS = 8,
    OPTION_JSON = 256,
};

typedef struct {
    const command *group, *chosen;
    int index; /* of the chosen name among the arguments */
} selection;

static error_t parse_subcommand(int key, char *text, struct argp_state *state) {
    selection *choice = state->input;
    if (key == ARGP_KEY_NO_ARGS)
        argp_state_help(state, stderr, ARGP_HELP_STD_HELP | ARGP_HELP_EXIT_ERR);
    if (key != ARGP_KEY_ARG)
        return ARGP_ERR_UNKNOWN;
    for (const command *const *each = choice->group->subcommands; *each; each++)
        if (strcmp((*each)->name, text) == 0)
            choice->chosen = *each;
    if (!choice->chosen)
        argp_error(state, "unknown command '%s'", text);
    choice->index = state->next - 1;
    state->next = state->argc; /* the rest belongs to the subcommand */
    return 0;
}

static void parse_or_exit(const struct argp *parser, int argc, char **argv, unsigned flags,
                          void *input) {
    /* argp itself exits on bad arguments, so this is a lack of memory. */
    error_t failure = argp_parse(parser, argc, argv, flags, NULL, input);
    if (failure) {
        fprintf(stderr, "%s: %s\n", argv[0], strerror(failure));
        exit(EXIT_FAILURE);
    }
}

static selection select_subcommand(const command *group, int argc, char **argv) {
    struct argp_option listing[MAX_SUBCOMMANDS + 2] = {{.doc = "Commands:"}};
    for (int i = 0; group->subcommands[i]; i++) {
        assert(i < MAX_SUBCOMMANDS);
        listing[i + 1] = (struct argp_option){
            .name = group->subcommands[i]->name,
            .flags = OPTION_DOC | OPTION_NO_USAGE,
            .doc = group->subcommands[i]->summary,
        };
    }
    struct argp parser = {listing, parse_subcommand, "COMMAND ...", .doc = group->summary};
    selection choice = {.group = group};
    parse_or_exit(&parser, argc, argv, ARGP_IN_ORDER, &choice);
    assert(choice.chosen);
    return choice;
}

typedef struct {
    void *input;
    report *out;
} destinations;

static error_t parse_shared(int key, char *text, struct argp_state *state) {
    (void)text;
    destinations *to = state->input;
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = to->input;
    else if (key == OPTION_JSON)
        report_use_json(to->out);
    else
        return ARGP_ERR_UNKNOWN;
    return 0;
}

void command_parse(const struct argp *parser, int argc, char **argv, void *input, report *out) {
    const struct argp_option options[] = {
        {"json", OPTION_JSON, .doc = "Print the result as JSON", .group = -1},
        {0},
    };
    const struct argp_child children[] = {{.argp = parser}, {0}};
    struct argp shared = {options, parse_shared, .children = children};
    parse_or_exit(&shared, argc, argv, 0, &(destinations){input, out});
}

static int run(const command *leaf, int argc, char **argv) {
    report out = {0};
    osp_status status = leaf->run(argc, argv, &out);
    progress_clear();
    if (status != OSP_OK) {
        report_discard(&out);
        fprintf(stderr, "%s: %s\n", argv[0], osp_last_error());
        bool bad_input = status == OSP_ERROR_INPUT || status == OSP_ERROR_UNSUPPORTED ||
                         status == OSP_ERROR_BUDGET;
        return bad_input ? EXIT_BAD_INPUT : EXIT_FAILURE;
    }
    if (report_finish(&out))
        return EXIT_SUCCESS;
    fprintf(stderr, "%s: the result cannot be written: %s\n", argv[0], strerror(errno));
    return EXIT_FAILURE;
}

/* argp takes a command's name from argv[0], so each level puts the whole `path` there. */
static int descend(const command *self, char *path, int argc, char **argv) {
    argv[0] = path;
    if (self->run)
        return run(self, argc, argv);
    selection choice = select_subcommand(self, argc, argv);
    char longer[64];
    snprintf(longer, sizeof longer, "%s %s", path, choice.chosen->name);
    return descend(choice.chosen, longer, argc - choice.index, argv + choice.index);
}

int command_main(const command *root, int argc, char **argv) {
    argp_err_exit_status = EXIT_BAD_INPUT;
    return descend(root, (char *)root->name, argc, argv);
}
