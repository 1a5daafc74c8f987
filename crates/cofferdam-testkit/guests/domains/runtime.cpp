// Uses the C++ and OpenMP runtimes.
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <omp.h>
#include <stdexcept>
#include <thread>
#include <vector>

namespace parser {
[[gnu::noinline]] void reject(int) { throw std::runtime_error("bad header"); }
}

extern "C" {

void throw_uncaught() { parser::reject(0); }

int catch_around(void (*body)()) {
    try {
        body();
    } catch (const std::exception &) {
        return 1;
    }
    return 0;
}

long sum_in_threads(int count) {
    std::mutex mutex;
    long sum = 0;
    std::vector<std::thread> threads;
    for (int number = 1; number <= count; number++) {
        threads.emplace_back([&, number] {
            static thread_local long own;
            for (int step = 0; step < 100; step++) {
                own += number;
                std::this_thread::yield();
            }
            std::lock_guard<std::mutex> guard(mutex);
            sum += own;
        });
    }
    for (auto &thread : threads) thread.join();
    return sum;
}

long sum_with_openmp(int count, int *team) {
    long sum = 0;
#pragma omp parallel for num_threads(4) reduction(+ : sum)
    for (int number = 1; number <= count; number++) {
        sum += number;
        if (number == count) *team = omp_get_num_threads();
    }
    return sum;
}

// Neither thread makes a system call while it waits for the other.
int spin_in_turns(int rounds) {
    std::atomic<int> turn{0};
    auto play = [&](int side) {
        for (int next = side; next < 2 * rounds; next += 2) {
            while (turn != next) {}
            turn++;
        }
    };
    std::thread other(play, 1);
    play(0);
    other.join();
    return turn;
}

// Has a thread that outlives the call add to a total of its own.
int add_in_worker(int amount) {
    static std::mutex mutex;
    static std::condition_variable changed;
    static int request, answer;
    [[maybe_unused]] static bool started = (std::thread([] {
        std::unique_lock<std::mutex> guard(mutex);
        for (int total = 0;;) {
            changed.wait(guard, [] { return request != 0; });
            answer = total += request;
            request = 0;
            changed.notify_all();
        }
    }).detach(), true);
    std::unique_lock<std::mutex> guard(mutex);
    request = amount;
    changed.notify_all();
    changed.wait(guard, [] { return request == 0; });
    return answer;
}

long call_from_threads(long (*host)(long), int count) {
    std::atomic<long> sum{0};
    std::vector<std::thread> threads;
    for (int number = 1; number <= count; number++) {
        threads.emplace_back([&, number] { sum += host(number); });
    }
    for (auto &thread : threads) thread.join();
    return sum;
}
}
