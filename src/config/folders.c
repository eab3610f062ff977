/* nvme_path and trace_file. Only the names are looked at, so a config can be checked on any
 * machine. */
#include "src/config/draft.h"

#include "base/error.h"
#include "base/text.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Drops "." and doubled or final slashes, so that spellings of a folder compare equal. ".." stays,
 * since it may follow a link. */
static void tidy(char *folder) {
    char *end = folder;
    for (const char *c = folder; *c; c++) {
        bool empty = c[0] == '/' && (c[1] == '/' || !c[1]);
        bool dot = c[0] == '/' && c[1] == '.' && (c[2] == '/' || !c[2]);
        if (dot)
            c++;
        else if (!empty)
            *end++ = *c;
    }
    end[end == folder] = '\0';
}

/* Absolute, because the process may change directory before the files are made. */
osp_status absolute_path_read(const char *path, const cJSON *json, char **absolute) {
    const char *name = json->valuestring, *base = "";
    char directory[PATH_MAX];
    if (name[0] == '~' && (name[1] == '/' || !name[1])) {
        base = getenv("HOME");
        name++;
    } else if (name[0] == '~' || name[0] == '$') {
        base = NULL;
    } else if (name[0] != '/') {
        base = getcwd(directory, sizeof directory);
    }
    if (!base)
        return FAIL(OSP_ERROR_INPUT, "%s is %s, which cannot be expanded; give an absolute path",
                    path, value_show(json).text);
    if (strlen(base) + 1 + strlen(name) >= PATH_MAX)
        return FAIL(OSP_ERROR_INPUT, "%s is longer than %d bytes", path, PATH_MAX);
    char *folder = text_format("%s/%s", base, name);
    if (!folder)
        return FAIL_NO_MEMORY();
    tidy(folder);
    *absolute = folder;
    return OSP_OK;
}

static osp_status add_folder(const char *path, const cJSON *json, offload_settings *offload) {
    if (value_is_one_of(json, WORDS("", "none")))
        return FAIL(OSP_ERROR_INPUT, "%s is %s, but the device is nvme; name a folder on that disk",
                    path, value_show(json).text);
    TRY(absolute_path_read(path, json, &offload->folders[offload->folder_count]));
    offload->folder_count++;
    return OSP_OK;
}

osp_status folders_read(const char *path, const cJSON *json, offload_settings *offload) {
    if (cJSON_IsString(json))
        return add_folder(path, json, offload);
    if (!json || !json->child)
        return FAIL(OSP_ERROR_INPUT,
                    "%s is not set, but the device is nvme; name a folder on that "
                    "disk",
                    path);
    if (cJSON_GetArraySize(json) > VOLUME_MAX_FOLDERS)
        return FAIL(OSP_ERROR_INPUT, "%s lists %d folders; the most is %d", path,
                    cJSON_GetArraySize(json), VOLUME_MAX_FOLDERS);
    for (const cJSON *item = json->child; item; item = item->next)
        TRY(add_folder(path, item, offload));
    return OSP_OK;
}
