#include "src/checkpoint/export.h"

#include "src/checkpoint/safetensors.h"
#include "src/checkpoint/spool.h"
#include "src/checkpoint/staging.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SUFFIX ".safetensors"
#define INDEX_SUFFIX SUFFIX ".index.json"

enum {
    /* Leaves room for "-00001-of-00002" and the longer suffix. */
    MOST_STEM_BYTES = 200,
};

typedef struct {
    const char *name, *type;
    shape extents;
    const saved_tensor *tensor; /* or else the bytes are at `data` */
    const void *data;
    osp_dtype dtype;
    uint64_t bytes;
    size_t file;
} item;

typedef struct {
    const attempt *trial;
    const export_source *source;
    path folder;
    char stem[MOST_STEM_BYTES + 1];
    staging area;
    item *items;
    size_t count, file_count;
    uint64_t total_bytes, done_bytes;
} exporter;

typedef struct {
    char text[NAME_MAX + 1];
} file_name;

static file_name name_with(const exporter *self, const char *suffix) {
    file_name name;
    snprintf(name.text, sizeof name.text, "%s%s", self->stem, suffix);
    return name;
}

static file_name numbered(const exporter *self, unsigned number, unsigned count) {
    char suffix[48];
    snprintf(suffix, sizeof suffix, "-%05u-of-%05u" SUFFIX, number, count);
    return name_with(self, suffix);
}

static file_name name_of(const exporter *self, size_t file) {
    return self->file_count == 1 ? name_with(self, SUFFIX)
                                 : numbered(self, (unsigned)file + 1, (unsigned)self->file_count);
}

/* ---- What goes where ---- */

static osp_status split_path(exporter *self, const char *file) {
    const char *slash = strrchr(file, '/'), *name = slash ? slash + 1 : file;
    size_t stem_bytes = size_minus(strlen(name), strlen(SUFFIX));
    if (stem_bytes == 0 || stem_bytes > MOST_STEM_BYTES || strcmp(name + stem_bytes, SUFFIX) != 0)
        return FAIL(OSP_ERROR_INPUT, "%.600s must end in a name such as model" SUFFIX, file);
    memcpy(self->stem, name, stem_bytes);
    snprintf(self->folder.text, sizeof self->folder.text, "%.*s", slash ? (int)(name - file) : 1,
             slash ? file : ".");
    return OSP_OK;
}

static void add_item(exporter *self, item added) {
    uint64_t limit = self->trial->options->file_bytes;
    added.bytes = added.extents.elements * safetensors_type_bytes(added.type);
    if (self->count > 0 && limit > 0 && self->done_bytes + added.bytes > limit) {
        self->file_count++;
        self->done_bytes = 0;
    }
    added.file = self->file_count - 1;
    self->done_bytes += added.bytes;
    self->total_bytes += added.bytes;
    self->items[self->count++] = added;
}

/* A tied tensor is written under each of its names, so that any loader finds it. */
static void add_tensor(exporter *self, const char *name, const saved_tensor *t) {
    const osp_checkpoint_options *options = self->trial->options;
    osp_dtype dtype = options->convert && t->dtype != OSP_BYTES ? options->dtype : t->dtype;
    item added = {name, safetensors_type_of(dtype), t->extents, t, .dtype = dtype};
    if (t->element_type) {
        added.type = t->element_type;
        shape_make(t->extents.extents, t->extents.dimensions - 1, &added.extents);
    }
    add_item(self, added);
}

static osp_status list_items(exporter *self) {
    const export_source *source = self->source;
    self->items = calloc(source->contents->count + source->extra_count + 1, sizeof *self->items);
    if (!self->items)
        return FAIL_NO_MEMORY();
    self->file_count = 1;
    for (size_t i = 0; i < source->contents->count; i++)
        add_tensor(self, source->contents->tensors[i].name, source->contents->tensors[i].original);
    for (size_t i = 0; i < source->extra_count; i++) {
        const osp_extra *extra = &source->extras[i];
        item added = {extra->name, extra->type, .data = extra->data};
        if (extra->kind == OSP_EXTRA_BUFFER &&
            shape_make(extra->shape, extra->dimensions, &added.extents))
            add_item(self, added);
    }
    self->done_bytes = 0;
    return OSP_OK;
}

/* Wider types go first in a file, which keeps every array aligned without padding. */
static int by_file_and_width(const void *a, const void *b) {
    const item *left = a, *right = b;
    if (left->file != right->file)
        return left->file < right->file ? -1 : 1;
    int wider = (int)safetensors_type_bytes(right->type) - (int)safetensors_type_bytes(left->type);
    return wider ? wider : strcmp(left->name, right->name);
}

/* ---- Writing ---- */

/* Arrays lie at multiples of their width, so no element is split between two pieces. */
static osp_status write_item(exporter *self, spool *out, const item *next) {
    const saved_tensor *t = next->tensor;
    if (!t)
        return spool_append(out, next->data, next->bytes);
    size_t width = dtype_bytes(next->dtype);
    for (uint64_t first = 0, count; first < t->extents.elements; first += count) {
        uint64_t room_bytes;
        char *room = spool_room(out, &room_bytes);
        count = size_min(room_bytes / width, t->extents.elements - first);
        TRY(lanes_poll_interrupt(self->trial->workers));
        TRY(self->source->read(self->source->context, t, first, count, next->dtype, room));
        TRY(spool_advance(out, count * width));
        self->done_bytes += count * width;
        attempt_report(self->trial, "exporting",
                       (double)self->done_bytes / (double)self->total_bytes);
    }
    return OSP_OK;
}

static osp_status write_file(exporter *self, size_t file, const item *first, const item *end) {
    safetensors_builder builder = {0};
    for (const item *each = first; each < end; each++)
        safetensors_add(&builder, "", each->name, each->type, &each->extents);
    char *header;
    uint64_t header_bytes;
    TRY(safetensors_finish(&builder, 0, &header, &header_bytes));
    path name = staging_path(self->folder.text, name_of(self, file).text);
    spool out;
    osp_status status =
        spool_open(&out, self->trial->workers, &name, header_bytes + builder.data_bytes);
    if (status == OSP_OK)
        status = spool_append(&out, header, header_bytes);
    free(header);
    for (const item *each = first; each < end && status == OSP_OK; each++)
        status = write_item(self, &out, each);
    if (status == OSP_OK)
        status = spool_finish(&out);
    spool_close(&out);
    return status;
}

static osp_status write_index(const exporter *self) {
    cJSON *tree = cJSON_CreateObject();
    bool whole =
        json_add_count(cJSON_AddObjectToObject(tree, "metadata"), "total_size", self->total_bytes);
    cJSON *map = cJSON_AddObjectToObject(tree, "weight_map");
    for (const item *each = self->items; each < self->items + self->count && whole; each++)
        whole = cJSON_AddStringToObject(map, each->name, name_of(self, each->file).text);
    char *text = whole ? cJSON_Print(tree) : NULL;
    cJSON_Delete(tree);
    path name = staging_path(self->folder.text, name_with(self, INDEX_SUFFIX).text);
    osp_status status = text ? path_write(name.text, text, strlen(text)) : FAIL_NO_MEMORY();
    cJSON_free(text);
    return status;
}

static osp_status write_extra_file(exporter *self, const osp_extra *extra) {
    shape extents;
    shape_make(extra->shape, extra->dimensions, &extents);
    TRY(path_write(staging_path(self->folder.text, extra->name).text, extra->data,
                   extents.elements * safetensors_type_bytes(extra->type)));
    return staging_move(&self->area, extra->name, self->folder.text);
}

/* ---- Switching ---- */

/* A loader would prefer an earlier export's single file to this one's index. */
static bool is_superseded(const char *name, const void *context) {
    const exporter *self = context;
    size_t stem_bytes = strlen(self->stem);
    if (strncmp(name, self->stem, stem_bytes) != 0)
        return false;
    if (name[stem_bytes] != '-')
        return strcmp(name + stem_bytes, self->file_count == 1 ? INDEX_SUFFIX : SUFFIX) == 0;
    unsigned number = (unsigned)strtoul(name + stem_bytes + 1, NULL, 10);
    unsigned count = (unsigned)strtoul(strrchr(name, '-') + 1, NULL, 10);
    return (count != self->file_count || count == 1) &&
           strcmp(name, numbered(self, number, count).text) == 0;
}

static osp_status publish(exporter *self) {
    const char *folder = self->folder.text;
    file_name index = name_with(self, INDEX_SUFFIX);
    /* No index may point at a mix of old and new files. */
    if (self->file_count > 1)
        unlink(path_join(folder, index.text).text);
    for (size_t file = 0; file < self->file_count; file++)
        TRY(staging_move(&self->area, name_of(self, file).text, folder));
    if (self->file_count > 1)
        TRY(staging_move(&self->area, index.text, folder));
    path_remove_files(folder, is_superseded, self);
    for (size_t i = 0; i < self->source->extra_count; i++)
        if (self->source->extras[i].kind == OSP_EXTRA_FILE)
            TRY(write_extra_file(self, &self->source->extras[i]));
    return path_sync_folder(folder);
}

static osp_status write_all(exporter *self, const char *file) {
    const osp_checkpoint_options *options = self->trial->options;
    if (options->convert && (unsigned)options->dtype > OSP_FP16)
        return FAIL(OSP_ERROR_INPUT, "an export is in fp32, bf16 or fp16");
    TRY(split_path(self, file));
    TRY(list_items(self));
    qsort(self->items, self->count, sizeof *self->items, by_file_and_width);
    TRY(staging_begin(&self->area, self->folder.text, self->trial->workers));
    const item *end = self->items;
    for (size_t number = 0; number < self->file_count; number++) {
        const item *first = end;
        while (end < self->items + self->count && end->file == number)
            end++;
        TRY(write_file(self, number, first, end));
    }
    if (self->file_count > 1)
        TRY(write_index(self));
    return publish(self);
}

osp_status export_write(const attempt *trial, const export_source *source, const char *file) {
    exporter self = {.trial = trial, .source = source};
    saved_error outcome = {0};
    error_save(&outcome, write_all(&self, file));
    staging_end(&self.area);
    free(self.items);
    return error_restore(&outcome);
}
