/* Stands in for fabric_nccl.c in a build without nccl.h. */
#include "src/ranks/fabric.h"

#include "base/log.h"

const bool fabric_has_nccl = false;

osp_status fabric_open_nccl(team *ranks, device *gpu, double timeout_s, fabric **opened) {
    (void)gpu, (void)timeout_s, (void)opened;
    log_line(OSP_LOG_WARNING, "Overspill was built without nccl.h, so tensors pass through host "
                              "memory, which is slower");
    return team_merge(ranks, &(uint64_t){1}, 1);
}
