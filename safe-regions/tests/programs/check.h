/* What the test programs share. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))
#define OPAQUE __attribute__((noinline))

/* An attack ends with this if it has worked. */
enum { REACHED = 42 };

/* Runs an attack in a child, and prints what became of it. */
static inline void try_attack(const char *name, void (*attack)(void)) {
    fflush(stdout);
    if (!fork()) {
        attack();
        _exit(0);
    }
    int status;
    wait(&status);
    const char *outcome = WIFEXITED(status) && WEXITSTATUS(status) == REACHED ? "reached"
                          : !WIFSIGNALED(status)                              ? "missed"
                          : WTERMSIG(status) == SIGABRT                       ? "stopped"
                                                                              : "faulted";
    printf("%s %s\n", name, outcome);
}
