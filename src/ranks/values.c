/* Reads and writes of whole tensors, a piece of one shard at a time, through host memory. */
#include "src/ranks/ranks.h"

#include <string.h>

/* `values` is the caller's array, or NULL if this rank has none. A failure of the shard is kept in
 * `failure`, since the other ranks can only learn of it once all pieces are through. */
static osp_status move_piece(osp_engine *engine, osp_tensor id, int owner, access_request piece,
                             char *values, saved_error *failure) {
    team *all = &engine->ranks->team;
    tensor *shard = engine->pager.tensors[id];
    bool in_place = values && (!piece.write || all->rank == 0);
    bool accesses = owner == all->rank && failure->status == OSP_OK;
    piece.values = in_place ? values : engine->ranks->piece;
    if (accesses && !piece.write)
        error_save(failure, pager_access(&engine->pager, shard, &piece));
    if (!piece.write || owner != 0)
        TRY(team_broadcast(all, piece.values, piece.count * value_bytes(shard, piece.part),
                           piece.write ? 0 : owner));
    if (accesses && piece.write)
        error_save(failure, pager_access(&engine->pager, shard, &piece));
    return OSP_OK;
}

static osp_status move_values(osp_engine *engine, const notice *request, char *values) {
    team *all = &engine->ranks->team;
    osp_tensor id = request->subject;
    const parameter *whole = &engine->parameters[id];
    access_request piece = {.part = (osp_part)request->words[0],
                            .write = request->kind == AT_WRITE,
                            .loss_scale = engine->scaler.scale};
    uint64_t first = request->words[1], end = first + request->words[2];
    size_t width = value_bytes(engine->pager.tensors[id], piece.part);
    if (piece.part == OSP_GRADIENT) {
        TRY(serve_reduce(whole->unit));
        TRY(retire_stashes(engine));
        TRY(team_check(all));
    }
    saved_error failure = {0};
    for (uint64_t at = first; at < end; at += piece.count) {
        piece.first = at % whole->shard_stride;
        piece.count = size_min(size_min(end - at, whole->shard_stride - piece.first),
                               PIECE_ELEMENTS - piece.first % PIECE_ELEMENTS);
        TRY(move_piece(engine, id, all->rank_at[at / whole->shard_stride], piece,
                       values ? values + (at - first) * width : NULL, &failure));
    }
    TRY(error_restore(&failure));
    return team_check(all);
}

osp_status serve_read(osp_engine *engine, const notice *request, void *values) {
    if (request->subject >= engine->pager.count || !engine->pager.tensors[request->subject] ||
        engine->parameters[request->subject].elements != request->words[3])
        return FAIL(OSP_ERROR_RANKS,
                    "the ranks disagree on their tensors: another rank reads "
                    "tensor %u, which this one lacks or has in another size",
                    request->subject);
    TRY(team_check(&engine->ranks->team));
    return move_values(engine, request, values);
}

/* A shard that the write does not reach must still have a gradient, of zeros, if any has one. */
static osp_status complete_gradient(osp_engine *engine, tensor *shard) {
    if (shard->has_gradient)
        return OSP_OK;
    TRY(provide_training(&engine->pager, shard));
    TRY(pager_access(
        &engine->pager, shard,
        &(access_request){OSP_GRADIENT, 0, shard->elements > 0, &(float){0}, true, 1}));
    shard->has_gradient = true;
    return OSP_OK;
}

osp_status ranks_access(osp_engine *engine, osp_tensor id, const access_request *request) {
    parameter *whole = &engine->parameters[id];
    notice mine = {request->write ? AT_WRITE : WANTS_READ,
                   id,
                   {request->part, request->first, request->count, whole->elements,
                    engine->pager.tensors[id]->dtype}};
    TRY(ranks_request(engine, &mine, request->values));
    if (!request->write)
        return OSP_OK;
    TRY(move_values(engine, &mine, request->values));
    if (request->part == OSP_GRADIENT && request->count > 0)
        return complete_gradient(engine, engine->pager.tensors[id]);
    bool weights = request->part == OSP_WEIGHTS || request->part == OSP_MASTER;
    return weights && whole->unit ? unit_changed(whole->unit) : OSP_OK;
}
