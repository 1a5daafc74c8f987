/*
 * Makes a module a program that src/external.rs can time: driver INPUT_FILE WORKLOAD.
 * It reports CPU time, since its rounds are too long to fit between other programs' turns.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

char *input(size_t bytes);
int32_t run(int workload);

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int argc, char **argv) {
    struct stat status;
    FILE *file = argc == 3 && !stat(argv[1], &status) ? fopen(argv[1], "r") : NULL;
    if (!file || fread(input(status.st_size), status.st_size, 1, file) != 1)
        return 2;
    /* glibc keeps more freed memory once a large block has been freed, as in a long-lived process. */
    void *volatile block = malloc(16 << 20);
    free(block);

    for (long count; scanf("%ld", &count) == 1; fflush(stdout)) {
        int32_t digest = 0;
        long long start = now();
        while (count--)
            if (!(digest = run(atoi(argv[2]))))
                return 1;
        printf("%lld %d\n", now() - start, digest);
    }
}
