#include "cli/folder.h"

#include "base/error.h"
#include "base/log.h"
#include "base/size.h"

#include <errno.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

/* With Lustre, GPFS, BeeGFS, WekaFS, CIFS, SMB2 and FUSE, which not every linux/magic.h has. */
static const uint32_t network_kinds[] = {
    NFS_SUPER_MAGIC, V9FS_MAGIC, 0x00c36400 /* Ceph */,
    0x0bd00bd0,      0x47504653, 0x19830326,
    0x18031977,      0xff534d42, 0xfe534d42,
    0x65735546,
};

osp_status folder_examine(const char *folder, folder_facts *facts) {
    *facts = (folder_facts){0};
    char name[sizeof facts->nearest.text], *nearest = name;
    snprintf(name, sizeof name, "%s", folder);
    struct stat about;
    struct statfs system;
    while (stat(nearest, &about) != 0) {
        if (errno != ENOENT || strcmp(nearest, ".") == 0)
            return FAIL(OSP_ERROR_INPUT, "%.300s: %s", folder, strerror(errno));
        nearest = dirname(nearest);
    }
    if (!S_ISDIR(about.st_mode) || statfs(nearest, &system) != 0)
        return FAIL(OSP_ERROR_INPUT, "%.300s is not a folder", nearest);
    snprintf(facts->nearest.text, sizeof facts->nearest.text, "%s", nearest);
    facts->device = about.st_dev;
    facts->free_bytes = system.f_bavail * (uint64_t)system.f_frsize;
    uint32_t kind = (uint32_t)system.f_type;
    facts->in_ram = kind == TMPFS_MAGIC || kind == RAMFS_MAGIC;
    for (size_t i = 0; i < LENGTH(network_kinds); i++)
        facts->on_network |= kind == network_kinds[i];
    return OSP_OK;
}

void folder_warn(const folder_facts *facts) {
    if (facts->in_ram || facts->on_network)
        log_line(OSP_LOG_WARNING, "%s is %s", facts->nearest.text,
                 facts->in_ram
                     ? "in RAM, so swap there would use up the memory that it should spare"
                     : "on the network or FUSE, so swap there would be slow");
}
