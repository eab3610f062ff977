#include "src/config/values.h"

#include "base/error.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define YES "true", "1", "yes", "on"
#define NO "false", "0", "no", "off"

#define TEXT(text) ((cJSON){.type = cJSON_String, .valuestring = (char *)(text)})

static phrase spell_number(double number) {
    phrase brief = phrase_format("%.15g", number);
    return strtod(brief.text, NULL) == number ? brief : phrase_format("%.17g", number);
}

/* A value as bare text, so that 3, 3.0 and " 3" are read by the same code. */
static phrase spell(const cJSON *json) {
    if (cJSON_IsString(json)) {
        const char *start = json->valuestring + strspn(json->valuestring, " \t\r\n");
        size_t length = strlen(start);
        while (length > 0 && isspace((unsigned char)start[length - 1]))
            length--;
        return phrase_format("%.*s", (int)length, start);
    }
    if (cJSON_IsNumber(json))
        return spell_number(json->valuedouble);
    if (cJSON_IsBool(json))
        return phrase_format(cJSON_IsTrue(json) ? "true" : "false");
    return phrase_format(cJSON_IsNull(json) ? "null" : cJSON_IsArray(json) ? "[...]" : "{...}");
}

phrase value_show(const cJSON *json) {
    if (cJSON_IsString(json))
        return phrase_format("\"%s\"", json->valuestring);
    if (!cJSON_IsArray(json) || cJSON_GetArraySize(json) > 4)
        return spell(json);
    phrase items = {0};
    for (const cJSON *item = json->child; item; item = item->next)
        phrase_list(&items, value_show(item).text);
    return phrase_format("[%s]", items.text);
}

static int find_word(const char *text, const char *const *words) {
    for (int i = 0; words[i]; i++) {
        if (strcasecmp(text, words[i]) == 0)
            return i;
    }
    return -1;
}

bool value_is_one_of(const cJSON *json, const char *const *words) {
    return find_word(spell(json).text, words) >= 0;
}

/* NaN if `unit` is none of B, K, Ki, KiB, KB, M, ... */
static double unit_bytes(const char *unit) {
    static const char prefixes[] = "kmgtp";
    if (find_word(unit, WORDS("", "B")) >= 0)
        return 1;
    const char *prefix = strchr(prefixes, tolower((unsigned char)unit[0]));
    int ending = find_word(unit + 1, WORDS("B", "", "i", "iB"));
    if (!prefix || ending < 0)
        return NAN;
    return pow(ending == 0 ? 1000 : 1024, (double)(prefix - prefixes + 1));
}

/* NaN if the value is not a number. */
static double to_number(const cJSON *json, bool with_unit) {
    phrase spelling = spell(json);
    char *rest;
    double number = strtod(spelling.text, &rest);
    if (rest == spelling.text)
        return NAN;
    if (with_unit)
        return round(number * unit_bytes(rest + strspn(rest, " ")));
    return *rest ? NAN : number;
}

static bool is_folder_list(const cJSON *json) {
    for (const cJSON *item = json->child; item; item = item->next) {
        if (!cJSON_IsString(item))
            return false;
    }
    return cJSON_IsArray(json);
}

/* A list of two numbers, or such a list or tuple in quotes. */
static bool to_pair(const cJSON *json, setting *result) {
    char first[32], second[32];
    int end = 0;
    if (cJSON_IsArray(json) && json->child && cJSON_GetArraySize(json) == 2) {
        result->number = to_number(json->child, false);
        result->second = to_number(json->child->next, false);
    } else if (cJSON_IsString(json) &&
               sscanf(json->valuestring, " %*1[[(]%31[^,],%31[^])]%*1[])] %n", first, second,
                      &end) == 2 &&
               end > 0 && !json->valuestring[end]) {
        result->number = to_number(&TEXT(first), false);
        result->second = to_number(&TEXT(second), false);
    } else {
        return false;
    }
    return isfinite(result->number) && isfinite(result->second);
}

static bool to_rate(const cJSON *json, double *rate) {
    *rate = to_number(json, false);
    return isfinite(*rate) && *rate >= 0;
}

/* Of a list, the setting's number is the first. */
static bool to_rates(const cJSON *json, setting *result) {
    if (!cJSON_IsArray(json))
        return to_rate(json, &result->number);
    for (const cJSON *item = json->child; item; item = item->next) {
        if (!to_rate(item, item == json->child ? &result->number : &(double){0}))
            return false;
    }
    return json->child;
}

/* Returns whether the value suits the key. */
static bool convert(const config_key *key, const cJSON *json, setting *result) {
    switch (key->type) {
    case TYPE_FLAG:
        result->number = value_is_one_of(json, WORDS(YES));
        return value_is_one_of(json, WORDS(YES, NO));
    case TYPE_CHOICE:
        result->number = find_word(spell(json).text, key->words);
        return result->number >= 0;
    case TYPE_PAIR:
        return to_pair(json, result);
    case TYPE_RATES:
        return to_rates(json, result);
    case TYPE_FOLDERS:
        return cJSON_IsString(json) || is_folder_list(json);
    case TYPE_TEXT:
        return cJSON_IsString(json);
    default: {
        double number = result->number = to_number(json, key->type == TYPE_SIZE);
        return number >= key->least && number <= key->most &&
               (key->type == TYPE_NUMBER ? isfinite(number) : number == floor(number));
    }
    }
}

phrase value_expectation(const config_key *key) {
    switch (key->type) {
    case TYPE_FLAG:
        return phrase_format("true or false");
    case TYPE_INTEGER:
        if (key->most > INT32_MAX)
            return phrase_format("a whole number, %.0f or more", key->least);
        return phrase_format("a whole number from %.0f to %.0f", key->least, key->most);
    case TYPE_NUMBER:
        return isinf(key->least) ? phrase_format("a finite number")
                                 : phrase_format("a finite number, %g or more", key->least);
    case TYPE_SIZE:
        return phrase_format("a positive size, in bytes or such as \"512MiB\" or \"1.5GB\"");
    case TYPE_PAIR:
        return phrase_format("a list of two numbers");
    case TYPE_RATES:
        return phrase_format("a number, 0 or more, or a list with one for each parameter group");
    case TYPE_FOLDERS:
        return phrase_format("a folder or a list of folders");
    case TYPE_TEXT:
        return phrase_format("text");
    default: {
        phrase choices = {0};
        for (const char *const *word = key->words; *word; word++)
            phrase_list(&choices, *word);
        return phrase_format("one of %s", choices.text);
    }
    }
}

osp_status value_read(const config_key *key, const cJSON *json, setting *result) {
    *result = (setting){0};
    bool automatic = value_is_one_of(json, WORDS("auto"));
    /* A null clipping limit or decay could mean "off" as well as "the default". */
    bool may_be_null = key->type != TYPE_NUMBER || key->automatic == AUTO_ENGINE;
    if ((cJSON_IsNull(json) && may_be_null) || (automatic && key->automatic == AUTO_ENGINE))
        return OSP_OK;
    result->unfilled = automatic && key->automatic == AUTO_TRAINER;
    if (result->unfilled)
        return OSP_OK;
    if (automatic)
        return FAIL(OSP_ERROR_INPUT,
                    "%s is \"auto\", which neither Overspill nor a trainer can choose for you; "
                    "set it to %s",
                    key->path, value_expectation(key).text);
    *result = (setting){.key = key, .json = json};
    if (convert(key, json, result))
        return OSP_OK;
    /* A choice that has advice is one of which only some are built. */
    if (key->advice && cJSON_IsString(json))
        return value_refuse(key, json);
    return FAIL(OSP_ERROR_INPUT, "%s must be %s, not %s", key->path, value_expectation(key).text,
                value_show(json).text);
}

setting value_default(const config_key *key) {
    setting result = {0};
    if (key->fallback)
        convert(key, &TEXT(key->fallback), &result);
    return result;
}

/* cJSON's own printing may lose a number's last bit. */
static cJSON *exact_number(double number) {
    return cJSON_CreateRaw(isinf(number) ? "1e999" : spell_number(number).text);
}

static cJSON *append_number(cJSON *list, double number) {
    if (list && cJSON_AddItemToArray(list, exact_number(number)))
        return list;
    cJSON_Delete(list);
    return NULL;
}

cJSON *value_tidy(const setting *given) {
    switch (given->key->type) {
    case TYPE_FLAG:
        return cJSON_CreateBool(given->number != 0);
    case TYPE_CHOICE:
        return cJSON_CreateString(given->key->words[(int)given->number]);
    case TYPE_PAIR:
        return append_number(append_number(cJSON_CreateArray(), given->number), given->second);
    case TYPE_FOLDERS:
    case TYPE_TEXT:
        return cJSON_Duplicate(given->json, true);
    default:
        if (!cJSON_IsArray(given->json))
            return exact_number(given->number);
        cJSON *list = cJSON_CreateArray();
        for (const cJSON *item = given->json->child; item; item = item->next)
            list = append_number(list, to_number(item, false));
        return list;
    }
}

bool value_is_on(const config_key *key, const cJSON *json) {
    if (!cJSON_IsObject(json))
        return !value_is_one_of(json, WORDS("null", "auto")) &&
               !value_is_one_of(json, key->words ? key->words : WORDS(NO, "none", ""));
    if (!key->toggle)
        return true;
    const cJSON *toggle = json_find(json, key->toggle);
    if (toggle)
        return value_is_on(key, toggle);
    /* Some sections only group others, each with a toggle of its own. */
    for (const cJSON *member = json->child; member; member = member->next) {
        if (cJSON_IsObject(member) && value_is_on(key, member))
            return true;
    }
    return false;
}

osp_status value_refuse(const config_key *key, const cJSON *json) {
    return FAIL(OSP_ERROR_UNSUPPORTED, "%s is %s, which Overspill does not support yet; %s",
                key->path, cJSON_IsObject(json) ? "switched on" : value_show(json).text,
                key->advice ? key->advice : "remove it");
}
