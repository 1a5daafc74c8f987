#include "check.h"

static void advice(void) {
    char *own = pages(2, MAP_PRIVATE), *shared = pages(1, MAP_SHARED);
    char *copied = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file_with("f", "f"), 0);
    *own = *shared = *copied = 'w';
    FAILS(madvise(copied, PAGE, MADV_FREE), EINVAL);
    FAILS(madvise(shared, PAGE, MADV_WIPEONFORK), EINVAL);
    FAILS(madvise(own, PAGE, MADV_REMOVE), EINVAL);
    CHECK(*own == 'w' && *copied == 'w');
    CHECK(madvise(own, PAGE, MADV_DONTNEED) == 0 && *own == 0);
    CHECK(madvise(copied, PAGE, MADV_DONTNEED) == 0 && *copied == 'f');
    CHECK(madvise(shared, PAGE, MADV_DONTNEED) == 0 && *shared == 'w');
    CHECK(madvise(shared, PAGE, MADV_REMOVE) == 0 && *shared == 0);

    unsigned char resident[2];
    CHECK(munmap(own + PAGE, PAGE) == 0);
    FAILS(madvise(own, 2 * PAGE, MADV_WILLNEED), ENOMEM);
    FAILS(mincore(own, 2 * PAGE, resident), ENOMEM);
    FAILS(msync(own, PAGE, MS_SYNC | MS_ASYNC), EINVAL);
    FAILS(mprotect(own, PAGE, 0x4000), EINVAL);
    FAILS(mmap(NULL, PAGE, PROT_READ, MAP_SHARED_VALIDATE | MAP_SYNC, file_with("g", "g"), 0), EOPNOTSUPP);
}

static void moving(void) {
    char *from = pages(1, MAP_PRIVATE), *to = pages(2, MAP_PRIVATE);
    *from = 'm';
    CHECK(mremap(from, PAGE, 2 * PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to && *to == 'm');
    FAILS(msync(from, PAGE, MS_ASYNC), ENOMEM);
}

static void locking(void) {
    char *key = pages(2, MAP_PRIVATE);
    CHECK(mlock(key + 1, PAGE) == 0 && strstr(text_of("/proc/self/status"), "VmLck:\t       8 kB"));
    *key = 'k';
    FAILS(madvise(key, PAGE, MADV_DONTNEED), EINVAL);
    CHECK(munlock(key, PAGE) == 0 && strstr(text_of("/proc/self/status"), "VmLck:\t       4 kB"));
    CHECK(*key == 'k' && munlockall() == 0);
}

static int recurse(int levels) {
    volatile char frame[PAGE];
    *frame = 1;
    return levels == 0 ? 0 : recurse(levels - 1) + *frame;
}

static void limits(void) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_STACK, &limit) == 0);
    limit.rlim_cur = 32 << 20;
    CHECK(setrlimit(RLIMIT_STACK, &limit) == 0 && recurse(4000) == 4000);

    pthread_attr_t attributes;
    void *lowest;
    size_t size;
    CHECK(pthread_getattr_np(pthread_self(), &attributes) == 0);
    CHECK(pthread_attr_getstack(&attributes, &lowest, &size) == 0 && size > 31 << 20);
    CHECK((uintptr_t)&size - (uintptr_t)lowest < size);

    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){256 << 20, RLIM_INFINITY}) == 0);
    FAILS(mmap(NULL, 256 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), ENOMEM);
    pages(1000, MAP_PRIVATE);
    FAILS(setrlimit(RLIMIT_AS, &(struct rlimit){2, 1}), EINVAL);

    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}) == 0);
    FAILS(dup(0), EMFILE);
}

static void checks(void) {
    advice();
    moving();
    locking();
    limits();
}
