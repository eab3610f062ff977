/* The public calls that add, describe, read, write and drop tensors. */
#include "src/ranks/ranks.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

osp_status engine_find(osp_engine *engine, osp_tensor id, tensor **found) {
    if (id >= engine->pager.count || !engine->pager.tensors[id] || engine->parameters[id].dropped)
        return FAIL(OSP_ERROR_INPUT, "tensor %" PRIu32 " was dropped or never added", id);
    *found = engine->pager.tensors[id];
    return OSP_OK;
}

static osp_status assign_role(tensor *t, const osp_role *role) {
    char unnamed[32];
    snprintf(unnamed, sizeof unnamed, "tensor %" PRIu32, t->id);
    char *name = strdup(role->name ? role->name : unnamed);
    if (!name)
        return FAIL_NO_MEMORY();
    free((char *)t->role.name);
    t->role = *role;
    t->role.name = name;
    t->role.frozen |= t->dtype == OSP_BYTES;
    return OSP_OK;
}

/* Fills in the entry for the next id. */
static osp_status describe_next(osp_engine *engine, const int64_t *shape, size_t dimensions,
                                uint64_t elements, uint64_t *shard_elements) {
    size_t id = engine->pager.count;
    if (id == engine->parameter_capacity) {
        parameter *grown = realloc(engine->parameters, (2 * id + 64) * sizeof *grown);
        if (!grown)
            return FAIL_NO_MEMORY();
        memset(grown + id, 0, (id + 64) * sizeof *grown);
        engine->parameters = grown;
        engine->parameter_capacity = 2 * id + 64;
    }
    parameter *whole = &engine->parameters[id];
    uint64_t position = engine->ranks ? (uint64_t)engine->ranks->team.position : 0;
    uint64_t stride = shard_stride_of(elements, (uint64_t)engine->rank_count);
    free(whole->shape);
    *whole = (parameter){
        .shape = calloc(dimensions + 1, sizeof *shape),
        .dimensions = dimensions,
        .elements = elements,
        .shard_stride = stride,
        .shard_first = position * stride,
    };
    if (!whole->shape)
        return FAIL_NO_MEMORY();
    for (size_t i = 0; i < dimensions; i++)
        whole->shape[i] = shape[i];
    *shard_elements = shard_length(whole, position);
    return OSP_OK;
}

static osp_status add(osp_engine *engine, osp_dtype dtype, const int64_t *shape, size_t dimensions,
                      const osp_role *role, osp_tensor *id) {
    REQUIRE(id);
    if (dimensions > 0)
        REQUIRE(shape);
    if ((unsigned)dtype > OSP_BYTES)
        return FAIL(OSP_ERROR_INPUT, "%d is not an osp_dtype", (int)dtype);
    uint64_t elements = 1;
    for (size_t i = 0; i < dimensions; i++)
        if (shape[i] < 0 || __builtin_mul_overflow(elements, (uint64_t)shape[i], &elements) ||
            elements > MOST_ELEMENTS)
            return FAIL(OSP_ERROR_INPUT,
                        "dimension %zu of a tensor is %" PRId64
                        "; it must not be negative, nor the tensor exceed 2^44 elements",
                        i, shape[i]);
    uint64_t shard_elements;
    TRY(describe_next(engine, shape, dimensions, elements, &shard_elements));
    tensor *t;
    TRY(pager_add(&engine->pager, dtype, shard_elements, &t));
    osp_status status = assign_role(t, role ? role : &(osp_role){0});
    if (status == OSP_OK)
        *id = t->id;
    else
        pager_drop(&engine->pager, t);
    return status;
}

osp_status osp_tensor_add(osp_engine *engine, osp_dtype dtype, const int64_t *shape,
                          size_t dimensions, const osp_role *role, osp_tensor *id) {
    ENGINE_CALL(engine, BEFORE_COMMIT, add(engine, dtype, shape, dimensions, role, id));
}

static osp_status set_role(osp_engine *engine, osp_tensor id, const osp_role *role) {
    REQUIRE(role);
    tensor *t;
    TRY(engine_find(engine, id, &t));
    return assign_role(t, role);
}

osp_status osp_tensor_set_role(osp_engine *engine, osp_tensor id, const osp_role *role) {
    ENGINE_CALL(engine, ANY_PHASE, set_role(engine, id, role));
}

static osp_status drop(osp_engine *engine, osp_tensor id) {
    tensor *t;
    TRY(engine_find(engine, id, &t));
    if (engine->parameters[id].leases > 0)
        return FAIL(OSP_ERROR_INPUT, "%s cannot be dropped while it is leased", t->role.name);
    if (!engine->parameters[id].unit)
        TRY(pager_drop(&engine->pager, t));
    engine->parameters[id].dropped = true;
    return OSP_OK;
}

osp_status osp_tensor_drop(osp_engine *engine, osp_tensor id) {
    ENGINE_CALL(engine, ANY_PHASE, drop(engine, id));
}

bool engine_has_gradient(const osp_engine *engine, const tensor *t) {
    return t->has_gradient || (engine->ranks && ranks_gradient_pending(engine, t->id));
}

static osp_status query(osp_engine *engine, osp_tensor id, osp_tensor_status *status) {
    REQUIRE(status);
    tensor *t;
    TRY(engine_find(engine, id, &t));
    const parameter *whole = &engine->parameters[id];
    uint64_t first = size_min(whole->shard_first, whole->elements);
    *status = (osp_tensor_status){
        .has_gradient = engine_has_gradient(engine, t),
        .updates = t->updates,
        .shard_first = first,
        .shard_count = size_min(whole->shard_stride, whole->elements - first),
        .resident = engine->pager.committed && !engine->ranks && !needs_window(&engine->pager, t),
    };
    return OSP_OK;
}

osp_status osp_tensor_query(osp_engine *engine, osp_tensor id, osp_tensor_status *status) {
    ENGINE_CALL(engine, ANY_PHASE, query(engine, id, status));
}

osp_status engine_access(osp_engine *engine, osp_tensor id, const access_request *request) {
    return engine->ranks ? ranks_access(engine, id, request)
                         : pager_access(&engine->pager, engine->pager.tensors[id], request);
}

static osp_status access_values(osp_engine *engine, osp_tensor id, osp_part part, uint64_t first,
                                uint64_t count, void *values, bool write) {
    tensor *t;
    TRY(engine_find(engine, id, &t));
    const char *name = t->role.name;
    const parameter *whole = &engine->parameters[id];
    if (count > 0)
        REQUIRE(values);
    if ((unsigned)part > OSP_GRADIENT)
        return FAIL(OSP_ERROR_INPUT, "%d is not an osp_part", (int)part);
    if (part != OSP_WEIGHTS && t->dtype == OSP_BYTES)
        return FAIL(OSP_ERROR_INPUT, "%s is opaque bytes, so it has only weights", name);
    if (part != OSP_WEIGHTS && !engine->pager.committed)
        return FAIL(OSP_ERROR_INPUT, "%s has only weights before osp_commit", name);
    if (first > whole->elements || count > whole->elements - first)
        return FAIL(OSP_ERROR_INPUT,
                    "%s has %" PRIu64 " elements, so %" PRIu64 " from %" PRIu64 " are too many",
                    name, whole->elements, count, first);
    if (write && whole->leases > 0 && (part == OSP_WEIGHTS || part == OSP_MASTER))
        return FAIL(OSP_ERROR_INPUT, "%s cannot be written while it is leased", name);
    access_request request = {part, first, count, values, write, engine->scaler.scale};
    return engine_access(engine, id, &request);
}

osp_status osp_read(osp_engine *engine, osp_tensor id, osp_part part, uint64_t first,
                    uint64_t count, void *values) {
    ENGINE_CALL(engine, ANY_PHASE, access_values(engine, id, part, first, count, values, false));
}

osp_status osp_write(osp_engine *engine, osp_tensor id, osp_part part, uint64_t first,
                     uint64_t count, const void *values) {
    ENGINE_CALL(engine, ANY_PHASE,
                access_values(engine, id, part, first, count, (void *)values, true));
}
