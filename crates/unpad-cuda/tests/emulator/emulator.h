// What the parts of the emulator share.
#pragma once

#include <cstddef>
#include <string>

#include "device.h"

namespace emulator {
struct Function {
    std::string name;
    void (*run)(const void* arguments);
    // What a launch may ask for: 48 KiB, until the function opts in to more.
    size_t shared_bytes = 48 << 10;
};

// Memory full of NaNs that ends where an unmapped page starts, give or take its alignment of 16. Null if there is none.
void* allocate(size_t bytes);
void release(void* memory);

// Whether work may be queued on `stream`: a context is current, and it is the stream that the test named.
bool accepts(void* stream);

// Adds to the calling thread's list of what it has launched.
void record(const std::string& name, Index grid, bool cooperative);

// Whether queued work is dropped, which leaves only the host's own cost.
extern bool is_idle;

// Compiles a module for the host, and loads it. Null if that fails.
void* compile(const std::string& source);

// Runs every block, `resident` of them at a time. Returns what went wrong, or null.
const char* run_grid(const Function&, const void* arguments, Index grid, unsigned threads, size_t shared_bytes,
                     size_t resident);
}  // namespace emulator
