#include "swap/disk.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

void disk_close(disk *self) {
    volume_close(self->files);
    free(self->holes);
}

osp_status disk_expect(disk *self, uint64_t bytes) {
    return bytes ? volume_reserve(self->files, self->live_bytes + bytes) : OSP_OK;
}

static void remove_hole(disk *self, size_t index) {
    self->hole_count--;
    memmove(&self->holes[index], &self->holes[index + 1],
            (self->hole_count - index) * sizeof(extent));
}

osp_status disk_take(disk *self, uint64_t bytes, uint64_t *offset) {
    size_t i = 0;
    while (i < self->hole_count && self->holes[i].bytes < bytes)
        i++;
    if (i < self->hole_count) {
        *offset = self->holes[i].offset;
        self->holes[i].offset += bytes;
        self->holes[i].bytes -= bytes;
        if (self->holes[i].bytes == 0)
            remove_hole(self, i);
    } else {
        TRY(volume_reserve(self->files, self->end + bytes));
        *offset = self->end;
        self->end += bytes;
    }
    self->live_bytes += bytes;
    return OSP_OK;
}

void disk_give_back(disk *self, uint64_t offset, uint64_t bytes) {
    self->live_bytes -= bytes;
    size_t i = self->hole_count;
    while (i > 0 && self->holes[i - 1].offset > offset)
        i--;
    if (i < self->hole_count && self->holes[i].offset == offset + bytes) {
        bytes += self->holes[i].bytes;
        remove_hole(self, i);
    }
    if (i > 0 && self->holes[i - 1].offset + self->holes[i - 1].bytes == offset) {
        offset = self->holes[--i].offset;
        bytes += self->holes[i].bytes;
        remove_hole(self, i);
    }
    if (offset + bytes == self->end) {
        self->end = offset;
        return;
    }
    /* Without memory to note the hole, it only goes unused. */
    extent *holes = realloc(self->holes, (self->hole_count + 1) * sizeof(extent));
    if (!holes)
        return;
    memmove(&holes[i + 1], &holes[i], (self->hole_count - i) * sizeof(extent));
    holes[i] = (extent){offset, bytes};
    self->holes = holes;
    self->hole_count++;
}
