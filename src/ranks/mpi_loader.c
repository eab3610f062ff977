/* Loads the MPI module from beside the library. */
#include "src/ranks/mpi_module.h"

#include "base/error.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

osp_status osp_mpi_communicator(const void *mpi_comm, osp_communicator *communicator) {
    if (!communicator)
        return FAIL(OSP_ERROR_INPUT, "osp_mpi_communicator was given NULL");
    static const char anchor;
    Dl_info library;
    const char *file = dladdr(&anchor, &library) ? library.dli_fname : "";
    const char *slash = strrchr(file, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s" MPI_MODULE_FILE, slash ? (int)(slash + 1 - file) : 0, file);
    /* Global, since Open MPI's own plugins look for its symbols. */
    void *module = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
    void *entry = module ? dlsym(module, "overspill_mpi_open") : NULL;
    if (!entry)
        return FAIL(OSP_ERROR_UNSUPPORTED,
                    "MPI is not available; install Open MPI with its headers, then Overspill "
                    "again: %s",
                    dlerror());
    const char *failure = ((__typeof__(&overspill_mpi_open))entry)(mpi_comm, communicator);
    return failure ? FAIL(OSP_ERROR_RANKS, "MPI could not start: %s", failure) : OSP_OK;
}
