/* One function, run on several threads at once. Like the engine's, they keep to the caller's NUMA
 * node, where its memory is. */
#pragma once

#include <overspill/overspill.h>

typedef osp_status (*worker_task)(void *context, size_t member);

/* Returns when every member has, with the first failure among them. */
osp_status workers_run(size_t members, worker_task task, void *context);
