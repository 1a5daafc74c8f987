// Throws through destructors, between threads, and out of a signal handler.
#include <csignal>
#include <cstdio>
#include <future>
#include <stdexcept>

struct Noisy {
    int depth;
    ~Noisy() { std::printf("unwound %d\n", depth); }
};

__attribute__((noinline)) static void descend(int depth) {
    Noisy noisy{depth};
    if (depth == 3) throw std::runtime_error("from below");
    if (depth < 3) descend(depth + 1);
}

static int *volatile nowhere;

int main() {
    for (auto launch : {std::launch::deferred, std::launch::async}) {
        try {
            std::async(launch, descend, 0).get();
        } catch (const std::exception &error) {
            std::puts(error.what());
        }
    }
    std::signal(SIGSEGV, [](int number) { throw number; });
    try {
        Noisy noisy{9};
        return *nowhere;
    } catch (int number) {
        std::printf("signal %d\n", number);
    }
}
