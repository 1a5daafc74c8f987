/* Preloaded, this makes the runtime find no protection keys on any CPU. */
int pkey_alloc(void) { return -1; }
