/* What osp_save, osp_load and osp_export share: an idle engine, its description, and its parts. */
#pragma once

#include "src/checkpoint/attempt.h"
#include "src/checkpoint/manifest.h"
#include "src/engine.h"
#include "swap/lagging.h"
#include "swap/section.h"

typedef struct {
    osp_engine *engine;
    osp_checkpoint_options options;
    attempt trial;
    manifest own;    /* the engine's tensors, under the caller's names */
    size_t position; /* of this rank's shard */
    bool leads;      /* rank 0 */
} session;

/* The body of a public call. `work` runs once all ranks are at `place`, even if the attempt has
 * been refused, and fails only if the engine cannot go on. */
osp_status session_run(osp_engine *engine, const osp_checkpoint_options *options, notice_kind place,
                       const char *call, osp_status (*work)(session *, void *), void *context);

/* Of what all ranks must have in common. */
uint64_t session_digest(const session *self, const char *tag);

static inline tensor *shard_of(const session *self, const saved_tensor *t) {
    return self->engine->pager.tensors[t->id];
}

/* A part of a sweep, as the engine holds it. */
static inline section stored_part_of(lane *worker, const tensor *t, uint64_t first, uint64_t count,
                                     plane_set planes) {
    return section_of(worker, t, (chunk){first / GRAIN_ELEMENTS, grain_count(count)}, planes,
                      missing_update(t));
}
