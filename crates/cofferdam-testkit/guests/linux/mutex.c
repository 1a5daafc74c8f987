// A recursive, robust mutex in a file, for domains and processes to contend for.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t *mutex;

int attach(const char *path, int is_new) {
    int fd = open(path, O_RDWR | O_CREAT, 0600);
    if (ftruncate(fd, sizeof *mutex) != 0) return -1;
    mutex = mmap(NULL, sizeof *mutex, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    pthread_mutexattr_t how;
    pthread_mutexattr_init(&how);
    pthread_mutexattr_setpshared(&how, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&how, PTHREAD_MUTEX_ROBUST);
    pthread_mutexattr_settype(&how, PTHREAD_MUTEX_RECURSIVE);
    return is_new ? pthread_mutex_init(mutex, &how) : 0;
}

int lock(void) { return pthread_mutex_lock(mutex); }
int try_lock(void) { return pthread_mutex_trylock(mutex); }
int unlock(void) { return pthread_mutex_unlock(mutex); }
int has_waiters(void) { return mutex->__data.__lock < 0; }

// Exits with the result of waiting for the mutex.
int main(int count, char **arguments) { return count == 2 && attach(arguments[1], 0) == 0 ? lock() : -1; }
