#include "tests/support/scratch.h"

#include "tests/support/scratch_root.h"

#include <criterion/criterion.h>
#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char folder[] = SCRATCH_ROOT "/scratch-XXXXXX";
static pid_t owner;

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk) {
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void) {
    /* A child that the test forked inherits this handler. */
    if (getpid() == owner)
        nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_folder(void) {
    if (!owner) {
        cr_assert(mkdtemp(folder), "%s: %s", folder, strerror(errno));
        owner = getpid();
        atexit(remove_folder);
    }
    return folder;
}

int open_files(void) {
    DIR *listing = opendir("/proc/self/fd");
    int count = 0;
    while (listing && readdir(listing))
        count++;
    if (listing)
        closedir(listing);
    return count;
}
