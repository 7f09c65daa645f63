// The threads that run a program together: their barrier, and how they divide a phase's tasks.
//
// Every standard header is included here, before a file selects its instruction set. The inline functions that
// the linker merges across files are therefore built for the baseline, and the rest have internal linkage.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "program.h"

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

struct alignas(128) Counter {
    std::atomic<Int> value{0};
};

struct Team {
    explicit Team(int most) : claimed(2 * most) {}
    Counter arrived, phase;
    std::vector<Counter> claimed;  // [thread, parity of the phase]: tasks taken from that thread's share
};

class Worker {
  public:
    const Int id, count;
    const Op* upcoming = nullptr;  // the next op that reads a matrix

    Worker(Team& team, int id, int count) : id(id), count(count), team(team) {}

    // The first of a thread's contiguous share of the tasks.
    Int share(Int tasks, Int thread) const { return ceil_div(tasks * thread, count); }

    // The next task of this phase, or -1: from the thread's own share, then from those of slower threads.
    Int claim(Int tasks) {
        for (; drained < count; ++drained) {
            const Int owner = (id + drained) % count, first = share(tasks, owner);
            const Int size = share(tasks, owner + 1) - first;
            auto& taken = claimed(owner);
            if (!size || taken.load(std::memory_order_relaxed) >= size) continue;
            if (Int task = taken.fetch_add(1, std::memory_order_relaxed); task < size) return first + task;
        }
        return -1;
    }

    // Ends a phase. A phase claims from at most one set of tasks.
    void barrier() {
        if (team.arrived.value.fetch_add(1, std::memory_order_acq_rel) + 1 == count * (phase + 1))
            team.phase.value.store(phase + 1, std::memory_order_release);
        for (Int spins = 0; team.phase.value.load(std::memory_order_acquire) == phase; ++spins) back_off(spins);
        claimed(id).store(0, std::memory_order_relaxed);  // next used two phases on
        ++phase;
        drained = 0;
    }

    // The thread's own memory, aligned to a cache line and valid until it next asks.
    static float* scratch(Int floats) {
        static thread_local std::vector<Counter> lines;
        const size_t needed = ceil_div(floats * sizeof(float), sizeof(Counter));
#ifdef __SANITIZE_ADDRESS__
        lines.clear();  // or an earlier, larger request would hide an overrun
#endif
        if (lines.size() < needed) lines = std::vector<Counter>(needed);
        return reinterpret_cast<float*>(lines.data());
    }

  private:
    Team& team;
    Int phase = 0, drained = 0;

    std::atomic<Int>& claimed(Int thread) { return team.claimed[2 * thread + phase % 2].value; }

    // A long wait means that the awaited thread has no core: offer it this one.
    static void back_off(Int spins) {
        if (spins > 3000) return std::this_thread::sleep_for(std::chrono::microseconds(50));
        if (spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
    }
};

using Kernels = void(const Op&, Worker&);
Kernels run_portable, run_avx2, run_avx512_bf16;
