/* The public calls on saved activations. They are each rank's own, so no other takes part. */
#include "src/engine.h"

static osp_status check_place(const osp_engine *engine, const void *data) {
    device *dev = engine->pager.device;
    if (data && dev->ops->holds && !dev->ops->holds(dev, data))
        return FAIL(OSP_ERROR_INPUT, "the activations are not in the memory of the engine's GPU");
    return OSP_OK;
}

static osp_status put(osp_engine *engine, const void *data, uint64_t size_bytes, void *stream,
                      osp_blob *blob) {
    REQUIRE(blob);
    if (size_bytes > 0)
        REQUIRE(data);
    TRY(check_place(engine, data));
    return blobs_put(&engine->pager.blobs, data, size_bytes, stream, blob);
}

osp_status osp_blob_put(osp_engine *engine, const void *data, uint64_t size_bytes, void *stream,
                        osp_blob *blob) {
    ENGINE_CALL(engine, AFTER_COMMIT, put(engine, data, size_bytes, stream, blob));
}

static osp_status take(osp_engine *engine, osp_blob blob, void *data, void *stream) {
    TRY(check_place(engine, data));
    return blobs_take(&engine->pager.blobs, blob, data, stream);
}

osp_status osp_blob_take(osp_engine *engine, osp_blob blob, void *data, void *stream) {
    ENGINE_CALL(engine, AFTER_COMMIT, take(engine, blob, data, stream));
}

osp_status osp_blob_drop(osp_engine *engine, osp_blob blob) {
    ENGINE_CALL(engine, AFTER_COMMIT, blobs_drop(&engine->pager.blobs, blob));
}
