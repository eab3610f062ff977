/* osp_export: rank 0 reads the live weights piece by piece, and the other ranks serve it. */
#include "src/checkpoint/export.h"
#include "src/checkpoint/session.h"
#include "src/ranks/ranks.h"

#include <stdlib.h>

enum {
    NARROWED_ELEMENTS = 1 << 20
};

typedef struct {
    const char *file;
    osp_engine *engine;
    saved_error failure; /* of a read, which the ranks cannot recover from */
} live_export;

static osp_status read_part(live_export *self, osp_tensor id, osp_part part, uint64_t first,
                            uint64_t count, void *values) {
    access_request request = {part, first, count, values, false, 1};
    error_save(&self->failure, engine_access(self->engine, id, &request));
    return error_restore(&self->failure);
}

static osp_status read_live(void *context, const saved_tensor *t, uint64_t first, uint64_t count,
                            osp_dtype dtype, char *values) {
    if (dtype == t->dtype || dtype == OSP_FP32)
        return read_part(context, t->id, dtype == t->dtype ? OSP_WEIGHTS : OSP_MASTER, first, count,
                         values);
    float *masters = malloc(NARROWED_ELEMENTS * sizeof *masters);
    osp_status status = masters ? OSP_OK : FAIL_NO_MEMORY();
    for (uint64_t done = 0; done < count && status == OSP_OK; done += NARROWED_ELEMENTS) {
        uint64_t length = size_min(NARROWED_ELEMENTS, count - done);
        status = read_part(context, t->id, OSP_MASTER, first + done, length, masters);
        if (status == OSP_OK)
            values_from_fp32(dtype, values + done * dtype_bytes(dtype), 1, masters, length);
    }
    free(masters);
    return status;
}

static osp_status export_live(session *run, void *context) {
    live_export *self = context;
    attempt *trial = &run->trial;
    export_source source = {&run->own, run->options.extras, run->options.extra_count, read_live,
                            self};
    TRY(attempt_agree(trial, session_digest(run, NULL)));
    if (run->leads)
        ATTEMPT(trial, export_write(trial, &source, self->file));
    TRY(error_restore(&self->failure));
    if (trial->others)
        TRY(ranks_request(run->engine, &(notice){.kind = AT_EXPORT}, NULL));
    return attempt_agree(trial, 0);
}

osp_status osp_export(osp_engine *engine, const char *file, const osp_checkpoint_options *options) {
    REQUIRE(file);
    return session_run(engine, options, AT_EXPORT, __func__, export_live,
                       &(live_export){.file = file, .engine = engine});
}
