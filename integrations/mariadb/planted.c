/* Functions for SQL, which play a secret on a connection's stack and an over-read in another's. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

void sweep(void);

static volatile char *volatile held;

/* The start of MariaDB's UDF_ARGS. */
struct arguments {
    unsigned count;
    int *types;
    long long **values;
};

/*
 * hold(n, keeps_key) reads the file secret-N to its stack, and removes the file. It returns when the
 * file `done` appears. Meanwhile it either keeps its key, as running code does, or gives it up.
 */
long long hold(void *state, struct arguments *arguments) {
    (void)state;
    char path[32], secret[32];
    snprintf(path, sizeof path, "../secret-%lld", *arguments->values[0]);
    held = secret;
    int file = open(path, O_RDONLY);
    if (read(file, secret, sizeof secret) != sizeof secret || close(file) || unlink(path))
        abort();
    while (access("../done", F_OK)) {
        if (*arguments->values[1])
            clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){.tv_nsec = 50000000}, NULL);
        else
            usleep(50000);
    }
    held = NULL;
    return 1;
}

/* peek() reads a byte of the latest hold()'s secret. */
long long peek(void) { return *held; }

long long over_read(void) {
    char secret[32];
    int file = open("../secret-own", O_RDONLY);
    if (read(file, secret, sizeof secret) != sizeof secret || close(file))
        abort();
    sweep();
    return 1;
}

char hold_init(void) { return 0; }
char peek_init(void) { return 0; }
char over_read_init(void) { return 0; }
