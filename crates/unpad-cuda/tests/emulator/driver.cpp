// The part of the CUDA driver's interface that unpad uses, over host memory. Device 0 is sized like an H100, and
// tests add others. It refuses what the real driver is documented to refuse. Work runs at once, before its call returns.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <utility>
#include <vector>

#include "emulator.h"

namespace {
enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    LAUNCH_FAILED = 719,
    COOPERATIVE_LAUNCH_TOO_LARGE = 720,
};

constexpr int RESERVED_SHARED_BYTES = 1 << 10;
constexpr size_t MEMORY_BYTES = size_t(1) << 32;
// A guess that keeps small grids quick. Without a cooperative launch, nothing promises more than one.
constexpr size_t ORDINARY_RESIDENT_BLOCKS = 6;

// A device is also its own primary context.
struct Device {
    int processors, shared_bytes;
    // The blocks that a cooperative launch may have, or 0 if there are no such launches.
    int resident_blocks;
    // The one text is replaced by the other in what it compiles, to make faulty kernels.
    std::string old_text, new_text;
};

struct Pool { unsigned long long release_threshold; };

constexpr int MOST_DEVICES = 64;
Device devices[MOST_DEVICES] = {{132, 227 << 10, 132, "", ""}};
std::atomic<int> device_count = 1;

thread_local std::vector<Device*> contexts;
thread_local std::string launches;
thread_local void* expected_stream;
thread_local bool capturing;

struct Mapping { char* start; size_t bytes; };

Status launch(const emulator::Function* function, emulator::Index grid, unsigned threads, size_t shared_bytes,
              void* stream, void** parameters, bool cooperative) {
    if (!emulator::accepts(stream)) return INVALID_HANDLE;
    const bool grid_fits = grid.x > 0 && grid.x < 1u << 31 && grid.y > 0 && grid.y < 1u << 16;
    if (!grid_fits || threads % 32 || threads > 1024 || shared_bytes > function->shared_bytes) return INVALID_VALUE;
    // A block may take all of a processor's registers.
    const size_t resident = cooperative ? contexts.back()->resident_blocks : ORDINARY_RESIDENT_BLOCKS;
    if (cooperative && grid.x * grid.y > resident) return resident ? COOPERATIVE_LAUNCH_TOO_LARGE : INVALID_VALUE;
    if (emulator::is_idle) return SUCCESS;
    emulator::record(function->name, grid, cooperative);
    const char* fault = emulator::run_grid(*function, parameters[0], grid, threads, shared_bytes, resident);
    if (fault) fprintf(stderr, "emulator: %s\n", fault);
    return fault ? LAUNCH_FAILED : SUCCESS;
}

template <class Work>
Status in_stream(void* stream, Work work) {
    if (!emulator::accepts(stream)) return INVALID_HANDLE;
    if (!emulator::is_idle) work();
    return SUCCESS;
}

template <class Value>
Status give(Value* to, Value value) {
    *to = value;
    return SUCCESS;
}
}  // namespace

namespace emulator {
bool is_idle;

void record(const std::string& name, Index grid, bool cooperative) {
    launches += name + " " + std::to_string(grid.x) + " " + std::to_string(grid.y) + (cooperative ? " true\n" : " false\n");
}

void* allocate(size_t bytes) {
    if (bytes > MEMORY_BYTES) return nullptr;
    const size_t page = getpagesize(), aligned = (bytes + 15) / 16 * 16;
    const size_t usable = (aligned + sizeof(Mapping) + page - 1) / page * page;
    void* start = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    char* end = static_cast<char*>(start) + usable;
    mprotect(end, page, PROT_NONE);
    reinterpret_cast<Mapping*>(end - aligned)[-1] = {static_cast<char*>(start), usable + page};
    return memset(end - aligned, 0xff, aligned);
}

void release(void* memory) {
    const Mapping mapping = static_cast<Mapping*>(memory)[-1];
    munmap(mapping.start, mapping.bytes);
}

bool accepts(void* stream) { return !contexts.empty() && stream == expected_stream; }
}  // namespace emulator

extern "C" {
// From now on, the calling thread must use this stream and no other.
void emulator_expect_stream(void* stream, bool is_capturing) {
    expected_stream = stream;
    capturing = is_capturing;
}

int emulator_contexts_entered() { return contexts.size(); }

// The ordinal of a device like this one. The arguments are the fields of `Device`.
int emulator_device(int processors, int shared_bytes, int resident_blocks, const char* old_text, const char* new_text) {
    static std::mutex one_at_a_time;
    const std::lock_guard lock(one_at_a_time);
    const auto found = std::find_if(devices, devices + device_count, [=](const Device& known) {
        return known.processors == processors && known.shared_bytes == shared_bytes &&
               known.resident_blocks == resident_blocks && known.old_text == old_text && known.new_text == new_text;
    });
    if (found == devices + MOST_DEVICES) abort();
    if (found == devices + device_count) {
        *found = {processors, shared_bytes, resident_blocks, old_text, new_text};
        ++device_count;
    }
    return found - devices;
}

// What the calling thread has launched since it last asked, a line each: the name, the grid, and if it is cooperative.
const char* emulator_take_launches() {
    thread_local std::string taken;
    taken = std::exchange(launches, {});
    return taken.c_str();
}

// From now on, all queued work is dropped, or runs again.
void emulator_set_idle(bool is_idle) { emulator::is_idle = is_idle; }

Status cuInit(unsigned) { return SUCCESS; }
// Older than any real libraries that the process has, so that unpad does not pick those.
Status cuDriverGetVersion(int* version) { return give(version, 12000); }
Status cuGetErrorString(int, const char** text) { return give(text, "refused by the emulator"); }
Status cuDeviceGetCount(int* count) { return give(count, device_count.load()); }
Status cuDeviceGet(int* device, int ordinal) { return ordinal < device_count ? give(device, ordinal) : INVALID_VALUE; }

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
    switch (attribute) {
        case 16: return give(value, devices[device].processors);
        case 75: return give(value, 9);  // compute capability, major
        case 76: return give(value, 0);  // and minor
        case 95: return give(value, int(devices[device].resident_blocks > 0));  // cooperative launches
        case 97: return give(value, devices[device].shared_bytes);
        case 111: return give(value, RESERVED_SHARED_BYTES);
        default: return INVALID_VALUE;
    }
}

Status cuDevicePrimaryCtxRetain(Device** context, int device) { return give(context, devices + device); }
Status cuCtxPushCurrent_v2(Device* context) {
    return context >= devices && context < devices + device_count ? (contexts.push_back(context), SUCCESS) : INVALID_CONTEXT;
}
Status cuCtxPopCurrent_v2(Device**) { return contexts.empty() ? INVALID_CONTEXT : (contexts.pop_back(), SUCCESS); }

Status cuStreamSynchronize(void* stream) { return in_stream(stream, [] {}); }
Status cuStreamIsCapturing(void* stream, int* status) { return in_stream(stream, [&] { *status = capturing; }); }

Status cuMemPoolCreate(Pool** pool, const int* properties) {
    const bool is_pinned_on_a_device = properties[0] == 1 && properties[2] == 1 && properties[3] < device_count;
    return is_pinned_on_a_device ? give(pool, new Pool{}) : INVALID_VALUE;
}
Status cuMemPoolSetAttribute(Pool* pool, int attribute, const unsigned long long* value) {
    const bool is_release_threshold = attribute == 4;
    return is_release_threshold ? give(&pool->release_threshold, *value) : INVALID_VALUE;
}
Status cuMemAlloc_v2(void** memory, size_t bytes) { return (*memory = aligned_alloc(256, bytes)) ? SUCCESS : OUT_OF_MEMORY; }
Status cuMemAllocFromPoolAsync(void** memory, size_t bytes, const Pool* pool, void* stream) {
    // The real driver takes a pool that keeps nothing, and then maps memory anew after each synchronisation.
    if (!emulator::accepts(stream) || pool->release_threshold == 0) return INVALID_HANDLE;
    return (*memory = emulator::allocate(bytes)) ? SUCCESS : OUT_OF_MEMORY;
}
Status cuMemFreeAsync(void* memory, void* stream) { return in_stream(stream, [=] { emulator::release(memory); }); }
Status cuMemsetD8Async(void* to, unsigned char value, size_t bytes, void* stream) {
    return in_stream(stream, [=] { memset(to, value, bytes); });
}
Status cuMemsetD32Async(unsigned* to, unsigned value, size_t count, void* stream) {
    return in_stream(stream, [=] { std::fill_n(to, count, value); });
}
Status cuMemsetD2D8Async(char* to, size_t pitch, unsigned char value, size_t bytes, size_t rows, void* stream) {
    if (pitch < bytes) return INVALID_VALUE;
    return in_stream(stream, [=] { for (size_t row = 0; row < rows; ++row) memset(to + row * pitch, value, bytes); });
}
Status cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
    return in_stream(stream, [=] { memcpy(to, from, bytes); });
}
Status cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
    return in_stream(stream, [=] { memcpy(to, from, bytes); });
}

// An image of the emulated NVRTC is the source itself.
Status cuModuleLoadData(void** module, const char* image) {
    if (contexts.empty()) return INVALID_CONTEXT;
    const Device& device = *contexts.back();
    std::string source = image;
    const size_t place = source.find(device.old_text);
    if (place != source.npos) source.replace(place, device.old_text.size(), device.new_text);
    return (*module = emulator::compile(source)) ? SUCCESS : INVALID_VALUE;
}

Status cuModuleGetFunction(emulator::Function** function, void* module, const char* name) {
    *function = new emulator::Function{name, reinterpret_cast<void (*)(const void*)>(dlsym(module, name))};
    return (*function)->run ? SUCCESS : NOT_FOUND;
}

Status cuFuncSetAttribute(emulator::Function* function, int attribute, int value) {
    const bool is_dynamic_shared_size = attribute == 8;
    if (contexts.empty()) return INVALID_CONTEXT;
    const bool fits = value <= contexts.back()->shared_bytes;
    return is_dynamic_shared_size && fits ? give(&function->shared_bytes, size_t(value)) : INVALID_VALUE;
}

Status cuLaunchKernel(const emulator::Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                      unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream, void** parameters,
                      void** extra) {
    if (z * threads_y * threads_z != 1 || extra) return INVALID_VALUE;
    return launch(function, {x, y}, threads, shared_bytes, stream, parameters, false);
}

Status cuLaunchCooperativeKernel(const emulator::Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream,
                                 void** parameters) {
    if (z * threads_y * threads_z != 1) return INVALID_VALUE;
    return launch(function, {x, y}, threads, shared_bytes, stream, parameters, true);
}
}
