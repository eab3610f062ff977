/* overspill info: what this machine offers, and what to do about what it lacks. */
#include "aio/queue.h"
#include "base/error.h"
#include "cli/command.h"
#include "cli/folder.h"
#include "src/config/phrase.h"
#include "src/ranks/fabric.h"
#include "src/ranks/mpi_module.h"
#include "swap/machine.h"

#include <dlfcn.h>
#include <numa.h>
#include <string.h>
#include <sys/resource.h>

/* `advice` is NULL where all is well. */
static void report_finding(report *out, const char *key, const char *label, const char *found,
                           const char *advice) {
    report_word(out, key, label, found);
    if (advice)
        report_word(out, phrase_format("%s_advice", key).text, "  what to do", advice);
}

static void report_processor(report *out) {
    const char *kernels = kernels_find(NULL)->name;
    int nodes = numa_available() < 0 ? 1 : numa_num_configured_nodes();
    report_section(out, "processor", "Processor");
    report_finding(out, "instruction_set", "instruction set", kernels,
                   strcmp(kernels, "scalar") == 0
                       ? "the update is slow without AVX2; let a virtual machine see the host's CPU"
                       : NULL);
    report_number(out, "cores", "cores for one engine", AS_COUNT, machine_choose_site(-1).cores);
    report_finding(out, "numa_nodes", "NUMA nodes", phrase_format("%d", nodes).text,
                   nodes > 1 ? "an engine uses its GPU's node, so do not bind a rank to another"
                             : NULL);
}

static void report_memory(report *out) {
    uint64_t available = machine_available_bytes(), room = machine_cgroup_bytes();
    struct rlimit locked = {0};
    getrlimit(RLIMIT_MEMLOCK, &locked);
    bool limited = room < UINT64_MAX / 4;
    report_section(out, "memory", "Memory");
    report_number(out, "available_bytes", "available", AS_SIZE, (double)available);
    report_finding(
        out, "cgroup", "left under cgroup limits", limited ? SIZE_TEXT(room) : "no limit",
        room <= available ? "more RAM is a larger cache: raise --mem or docker --memory" : NULL);
    report_finding(out, "locked", "locked-memory limit",
                   locked.rlim_cur == RLIM_INFINITY ? "no limit" : SIZE_TEXT(locked.rlim_cur),
                   locked.rlim_cur < 64 * MIB
                       ? "I/O costs a little more CPU; use ulimit -l unlimited, or docker --ulimit "
                         "memlock=-1"
                       : NULL);
}

static void report_disk(report *out, const char *folder, const folder_facts *facts) {
    const io_backend *io;
    bool has_uring = io_choose(IO_URING, &io) == OSP_OK;
    report_section(out, "disk", "Disk");
    report_finding(out, "io_uring", "io_uring", has_uring ? "yes" : "refused",
                   has_uring
                       ? NULL
                       : "threads are used instead; allow io_uring in the seccomp profile, or "
                         "set the sysctl kernel.io_uring_disabled to 0");
    report_word(out, "folder", "folder", folder);
    report_number(out, "free_bytes", "free", AS_SIZE, (double)facts->free_bytes);
    const char *kind = facts->in_ram       ? "in RAM (tmpfs)"
                       : facts->on_network ? "on the network or FUSE"
                                           : NULL;
    report_finding(out, "file_system", "file system", kind ? kind : "local",
                   kind ? "choose an nvme_path on a local NVMe drive" : NULL);
    folder_warn(facts);
    volume *trial;
    if (volume_open(&(const char *){facts->nearest.text}, 1, &trial) != OSP_OK) {
        report_finding(out, "direct_io", "direct I/O", osp_last_error(),
                       "name a folder that you may write to");
        return;
    }
    bool direct = volume_is_direct(trial);
    volume_close(trial);
    report_finding(out, "direct_io", "direct I/O", direct ? "yes" : "no",
                   direct ? NULL : "swap goes through the page cache; prefer ext4 or XFS");
}

static void report_gpu(report *out) {
    device *gpu;
    uint64_t bytes = 0;
    if (device_open_cuda(0, &gpu) != OSP_OK) {
        report_finding(
            out, "cuda", "CUDA", osp_last_error(),
            "training runs on the CPU; if there is a GPU, check that nvidia-smi sees it");
        return;
    }
    gpu->ops->available(gpu, &bytes);
    report_word(out, "cuda", "CUDA", phrase_format("GPU 0 has %s free", SIZE_TEXT(bytes)).text);
    gpu->ops->close(gpu);
}

static void report_transports(report *out) {
    bool has_nccl = fabric_has_nccl && dlopen(NCCL_LIBRARY, RTLD_LAZY | RTLD_LOCAL);
    report_finding(out, "nccl", "NCCL",
                   has_nccl          ? "yes"
                   : fabric_has_nccl ? "no " NCCL_LIBRARY
                                     : "not built in",
                   has_nccl ? NULL
                   : fabric_has_nccl
                       ? "PyTorch brings its own; C trainers on several GPUs need libnccl2"
                       : "for several GPUs, install nvcc and nccl.h, and build again");
    if (!OSP_HAS_MPI_MODULE)
        report_finding(out, "mpi", "Open MPI", "not built in",
                       "only mpirun needs it: install libopenmpi-dev, and build again");
    else if (!dlopen(MPI_LIBRARY, RTLD_LAZY | RTLD_LOCAL))
        report_finding(out, "mpi", "Open MPI", "no " MPI_LIBRARY,
                       "only mpirun needs it: install openmpi-bin");
    else
        report_word(out, "mpi", "Open MPI", "yes");
}

static error_t parse_option(int key, char *text, struct argp_state *state) {
    if (key != ARGP_KEY_ARG || state->arg_num > 0)
        return ARGP_ERR_UNKNOWN;
    *(const char **)state->input = text;
    return 0;
}

static const struct argp parser = {
    .parser = parse_option,
    .args_doc = "[PATH]",
    .doc = "Says what this machine offers, and what to do where it is missing or slow."
           "\vPATH is the nvme_path to examine, by default the working folder. It is not created.",
};

static osp_status run(int argc, char **argv, report *out) {
    const char *folder = ".";
    command_parse(&parser, argc, argv, &folder, out);
    folder_facts facts;
    TRY(folder_examine(folder, &facts));
    report_processor(out);
    report_memory(out);
    report_disk(out, folder, &facts);
    report_section(out, "accelerators", "GPUs and ranks");
    report_gpu(out);
    report_transports(out);
    return OSP_OK;
}

const command info_command = {"info", "Say what this machine offers and lacks", .run = run};
