/* Finds out which ranks share what, and splits the communicator to match. */
#include "src/ranks/team.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    machine_identity machine;
    cpu_set_t cpus;
    char device[32];
    int node, secondary_ranks;
} member;

static bool same_machine(const member *a, const member *b) {
    return strcmp(a->machine.boot, b->machine.boot) == 0;
}

static bool same_node(const member *a, const member *b) {
    if (a->node || b->node)
        return a->node == b->node;
    return same_machine(a, b) && strcmp(a->machine.network, b->machine.network) == 0;
}

static void count_sharers(team *self, const member *members) {
    const member *me = &members[self->rank];
    for (const member *other = members; other < members + self->size; other++) {
        if (!same_machine(me, other))
            continue;
        self->sharers.memory++;
        self->sharers.cores += CPU_EQUAL(&me->cpus, &other->cpus);
        self->sharers.device += strcmp(me->device, other->device) == 0;
    }
}

/* Numbers each rank's node, and its place in it. Returns the ranks in a node, or 0 if it varies. */
static int find_nodes(const member *members, int size, int *nodes, int *places) {
    int count = 0, largest = 0;
    for (int rank = 0; rank < size; rank++) {
        int last = rank - 1;
        while (last >= 0 && !same_node(&members[last], &members[rank]))
            last--;
        nodes[rank] = last < 0 ? count++ : nodes[last];
        places[rank] = last < 0 ? 0 : places[last] + 1;
        largest = places[rank] + 1 > largest ? places[rank] + 1 : largest;
    }
    return largest * count == size ? largest : 0;
}

static osp_status split(const osp_communicator *world, const int *colors, double timeout_s,
                        osp_communicator *part) {
    return transport_status(world->split(world->context, colors, timeout_s, part));
}

static osp_status arrange(team *self, const osp_communicator *world, const member *members,
                          double timeout_s, int *nodes, int *places) {
    int per_node = find_nodes(members, self->size, nodes, places);
    int secondary = members[0].secondary_ranks;
    for (int rank = 1; rank < self->size; rank++)
        if (members[rank].secondary_ranks != secondary)
            return TEAM_FAIL(self, "zero_hpz_partition_size is %d on rank 0, but %d on rank %d",
                             secondary, members[rank].secondary_ranks, rank);
    if (secondary > 1 && (per_node == 0 || per_node % secondary != 0)) {
        self->broken = true;
        return FAIL(OSP_ERROR_INPUT,
                    "zero_hpz_partition_size is %d, but it must divide the number of ranks in each "
                    "node, and this job of %d has %d (0 if it varies)",
                    secondary, self->size, per_node);
    }
    if (per_node == 0)
        log_line(OSP_LOG_INFO,
                 "nodes differ in their numbers of ranks, so each rank counts as one");
    /* The ranks that share a secondary copy act as a node. */
    int group = secondary > 1 ? secondary : per_node ? per_node : 1;
    for (int rank = 0; rank < self->size; rank++) {
        nodes[rank] = per_node ? (nodes[rank] * per_node + places[rank]) / group : rank;
        places[rank] %= group;
    }
    /* A part orders its ranks by rank, so positions must too. */
    for (int place = 0, position = 0; place < group; place++)
        for (int rank = 0; rank < self->size; rank++)
            if (places[rank] == place)
                self->rank_at[position++] = rank;
    while (self->rank_at[self->position] != self->rank)
        self->position++;
    TRY(split(world, nodes, timeout_s, &self->groups[GROUP_NODE]));
    return split(world, places, timeout_s, &self->groups[GROUP_ACROSS]);
}

static osp_status introduce(team *self, const osp_communicator *world,
                            const rank_settings *settings, const pager *local, member *members,
                            int *colors) {
    TRY(split(world, colors, settings->timeout_s, &self->control));
    self->broken = false;
    member *me = &members[self->rank];
    me->machine = machine_identify();
    me->cpus = local->lanes.site.cpus;
    me->node = world->node;
    me->secondary_ranks = settings->secondary_ranks;
    if (local->device)
        memcpy(me->device, local->device->address, sizeof me->device);
    TRY(team_all_gather(self, members, sizeof *me));
    count_sharers(self, members);
    uint64_t shared = self->sharers.device > 1;
    TRY(team_merge(self, &shared, 1));
    self->devices_shared = shared;
    return arrange(self, world, members, settings->timeout_s, colors, colors + self->size);
}

osp_status team_open(team *self, const osp_communicator *world, const rank_settings *settings,
                     const pager *local) {
    size_t size = (size_t)world->size;
    *self = (team){
        .rank = world->rank,
        .size = world->size,
        .one_thread = world->one_thread,
        .rank_at = calloc(size, sizeof(int)),
        .notices = calloc(size, sizeof(notice)),
        .broken = true,
    };
    member *members = calloc(size, sizeof *members);
    int *colors = calloc(2 * size, sizeof *colors);
    osp_status status = self->rank_at && self->notices && members && colors
                            ? introduce(self, world, settings, local, members, colors)
                            : FAIL_NO_MEMORY();
    self->broken |= status != OSP_OK;
    free(members);
    free(colors);
    return status;
}

void team_close(team *self) {
    osp_communicator *parts[] = {&self->groups[GROUP_ACROSS], &self->groups[GROUP_NODE],
                                 &self->control};
    for (size_t i = 0; i < LENGTH(parts); i++)
        if (parts[i]->close)
            parts[i]->close(parts[i]->context);
    free(self->rank_at);
    free(self->notices);
}
