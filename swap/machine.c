#include "swap/machine.h"

#include "base/size.h"

#include <ctype.h>
#include <limits.h>
#include <numa.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The number after `key` on the first line that starts with it, or `otherwise`. */
static uint64_t read_number(const char *folder, const char *name, const char *key,
                            uint64_t otherwise) {
    char path[PATH_MAX + 64], line[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return otherwise;
    uint64_t number = otherwise;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *end;
        uint64_t parsed = strtoull(line + strlen(key), &end, 10);
        if (end != line + strlen(key))
            number = parsed;
        break;
    }
    fclose(file);
    return number;
}

typedef struct {
    const char *controllers, *mount, *limit, *usage, *active_cache, *inactive_cache;
} cgroup_version;

static const cgroup_version cgroup_versions[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

/* The least room in a group and its ancestors: Slurm sets the limit above the task's own group. */
static uint64_t cgroup_room(const cgroup_version *version, const char *group) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", version->mount, group);
    uint64_t room = UINT64_MAX;
    for (; strlen(folder) >= strlen(version->mount); *strrchr(folder, '/') = '\0') {
        uint64_t cache = read_number(folder, "memory.stat", version->active_cache, 0) +
                         read_number(folder, "memory.stat", version->inactive_cache, 0);
        uint64_t used = size_minus(read_number(folder, version->usage, "", 0), cache);
        uint64_t limit = read_number(folder, version->limit, "", UINT64_MAX);
        room = size_min(room, size_minus(limit, used));
    }
    return room;
}

uint64_t machine_cgroup_bytes(void) {
    uint64_t available = UINT64_MAX;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return available;
    char line[PATH_MAX / 2];
    while (fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        const char *fields = line + strcspn(line, ":");
        for (size_t i = 0; i < LENGTH(cgroup_versions); i++) {
            const cgroup_version *version = &cgroup_versions[i];
            size_t length = strlen(version->controllers);
            if (strncmp(fields, version->controllers, length) == 0)
                available = size_min(available, cgroup_room(version, fields + length));
        }
    }
    fclose(groups);
    return available;
}

uint64_t machine_available_bytes(void) {
    uint64_t free_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)getpagesize() / KIB;
    return size_min(read_number("/proc", "meminfo", "MemAvailable:", free_kib) * KIB,
                    machine_cgroup_bytes());
}

machine_identity machine_identify(void) {
    machine_identity self = {0};
    char host[64] = {0}, space[48] = {0};
    gethostname(host, sizeof host - 1);
    if (readlink("/proc/self/ns/net", space, sizeof space - 1) < 0)
        space[0] = '\0';
    snprintf(self.network, sizeof self.network, "%s %s", host, space);
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!file || !fgets(self.boot, sizeof self.boot, file))
        memcpy(self.boot, host, sizeof self.boot - 1);
    if (file)
        fclose(file);
    return self;
}

int machine_node_of_pci(const char *address) {
    char folder[128];
    snprintf(folder, sizeof folder, "/sys/bus/pci/devices/%s", address);
    for (char *letter = folder; *letter; letter++)
        *letter = (char)tolower(*letter);
    uint64_t node = read_number(folder, "numa_node", "", UINT64_MAX);
    return node <= INT_MAX ? (int)node : -1;
}

machine_site machine_choose_site(int wanted_node) {
    machine_site site = {.node = -1};
    if (sched_getaffinity(0, sizeof site.cpus, &site.cpus) != 0)
        for (long cpu = 0; cpu < sysconf(_SC_NPROCESSORS_ONLN) && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, &site.cpus);
    /* libnuma fills its tables at their first use, without a lock. */
    static pthread_mutex_t numa_lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&numa_lock);
    if (numa_available() >= 0)
        site.node = wanted_node >= 0 ? wanted_node : numa_node_of_cpu(sched_getcpu());
    cpu_set_t near;
    CPU_ZERO(&near);
    for (int cpu = 0; site.node >= 0 && cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &site.cpus) && numa_node_of_cpu(cpu) == site.node)
            CPU_SET(cpu, &near);
    pthread_mutex_unlock(&numa_lock);
    if (CPU_COUNT(&near) > 0)
        site.cpus = near;
    site.cores = (uint32_t)CPU_COUNT(&site.cpus);
    return site;
}
