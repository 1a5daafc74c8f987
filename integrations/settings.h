/* The environment variables that choose how an integration's vaults are made. */
#ifndef SETTINGS_H
#define SETTINGS_H

#include <cofferdam.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char technique_setting[32];
static unsigned flags_setting;

/* Once, at the start, since a daemon may clear its environment. */
__attribute__((constructor)) static void read_settings(void) {
    if (*technique_setting)
        return;
    const char *name = secure_getenv("COFFERDAM_TECHNIQUE"), *allows_swap = secure_getenv("COFFERDAM_ALLOW_SWAP");
    flags_setting = allows_swap && !strcmp(allows_swap, "1") ? COFFERDAM_ALLOW_SWAP : 0;
    snprintf(technique_setting, sizeof technique_setting, "%s", name && *name ? name : "pages");
}

static inline const char *vault_technique(void) { return read_settings(), technique_setting; }
static inline unsigned vault_flags(void) { return read_settings(), flags_setting; }

#endif
