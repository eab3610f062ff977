/* What this process may use of the machine. */
#pragma once

#include <sched.h>
#include <stdint.h>

/* What this process's cgroups leave; close to UINT64_MAX if they set no limit. */
uint64_t machine_cgroup_bytes(void);

/* RAM that can be taken now without swapping or passing a cgroup's limit. */
uint64_t machine_available_bytes(void);

/* Text that is the same for processes that share RAM, and for those that share a network stack. */
typedef struct {
    char boot[40], network[128];
} machine_identity;

machine_identity machine_identify(void);

/* The NUMA node of a PCI device such as "0000:3B:00.0", or -1. */
int machine_node_of_pci(const char *address);

typedef struct {
    int node; /* -1 without NUMA */
    cpu_set_t cpus;
    uint32_t cores;
} machine_site;

/* Where the pool and the workers go: `wanted_node`, or for -1 the node that the caller runs on,
 * with that node's CPUs in the caller's mask; the whole mask where the two share none. */
machine_site machine_choose_site(int wanted_node);
