/* Work on a checkpoint without an engine. */
#pragma once

#include "src/checkpoint/reader.h"

/* Reads and checks every byte. Of `options`, only `progress` is used. */
osp_status checkpoint_verify(checkpoint *saved, const osp_checkpoint_options *options);

/* As osp_export, with rank 0's extras. */
osp_status checkpoint_export(checkpoint *saved, const char *file,
                             const osp_checkpoint_options *options);
