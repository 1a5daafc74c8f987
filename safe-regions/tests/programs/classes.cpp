// C++: templates, inline variables, atomics, threads, exceptions, and a malloc that libstdc++ calls early.
#include <cofferdam_safe_regions.h>

#include <atomic>
#include <stdexcept>
#include <thread>

#include "check.h"

inline COFFERDAM_SAFE_GLOBAL std::atomic<int> allocations;
inline COFFERDAM_SAFE_GLOBAL int first_process = getpid();

extern "C" void *__libc_malloc(size_t);

extern "C" COFFERDAM_SAFE_ACCESS void *malloc(size_t size) noexcept {
    allocations.fetch_add(1);
    return __libc_malloc(size);
}

template <typename T> class Stack {
public:
    virtual ~Stack() { cofferdam_safe_free(items); }

    void push(T item) { items[count++] = item; }

    virtual T pop() {
        if (!count)
            throw std::out_of_range("empty");
        return items[--count];
    }

    T *leak() { return items; }

private:
    COFFERDAM_SAFE_ACCESS T *items = static_cast<T *>(cofferdam_safe_alloc(8 * sizeof(T)));
    size_t count = 0;
};

COFFERDAM_SAFE_ACCESS static bool has_started() { return allocations.load() > 0 && first_process == getpid(); }

static Stack<long> stack;

int main() {
    CHECK(has_started());
    std::thread([] { stack.push(7); }).join();
    try_attack("write", [] {
        *stack.leak() = 8;
        _exit(stack.pop() == 8 ? REACHED : 0);
    });
    CHECK(stack.pop() == 7);
    try {
        stack.pop();
    } catch (const std::exception &error) {
        puts(error.what());
    }
}
