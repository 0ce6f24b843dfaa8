// A stand-in for libcuda and libnvrtc that runs kernels on the CPU, for machines with no GPU.
//
// It checks the launch code and the kernels' arithmetic, addressing, alignment and barriers. It
// says nothing of speed, of races between GPU threads, or of how NVIDIA's libraries behave.
// As on a GPU, a kernel has not run until something waits for it, and a thread needs a current
// context for each call that NVIDIA documents as failing with CUDA_ERROR_INVALID_CONTEXT.
// MOCK_CUDA_DIR names a folder that holds device.h and takes the compiled modules. With
// MOCK_CUDA_OLD_DRIVER set, the driver is older than the compiler.

#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "device.h"

MockIndex threadIdx, blockIdx, gridDim;

namespace {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    COMPILATION = 6,
    NO_DEVICE = 100,
    INVALID_CONTEXT = 201,
    UNSUPPORTED_PTX_VERSION = 222,
    NOT_FOUND = 500,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713
};

constexpr unsigned THREADS = 256;
constexpr size_t PAGE = 4096;

// A kernel's one struct goes by value, so a larger one passes it as well.
struct alignas(8) Argument {
    char bytes[256];
};

struct Kernel {
    void (*entry)(Argument);
    size_t argument_size;
    bool has_barriers;
};

// A thread of a kernel that has barriers.
struct Fiber {
    ucontext_t context;
    bool done;
    char stack[64 << 10];
};

typedef std::chrono::steady_clock Clock;

typedef std::map<char*, size_t> Ranges;

std::mutex gpu;
Ranges allocations, pins;
std::vector<std::function<void()>> stream;
thread_local void* current_context;
Fiber fibers[THREADS];
ucontext_t scheduler;
Kernel running;
Argument argument;
unsigned launches;

void run_fiber() {
    running.entry(argument);
    fibers[threadIdx.x].done = true;
}

// Both orders are used, so that a missing barrier shows in one of them.
unsigned thread_at(unsigned turn) { return launches & 1 ? turn : THREADS - 1 - turn; }

void run_block_with_barriers() {
    for (Fiber& fiber : fibers) {
        getcontext(&fiber.context);
        fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
        fiber.context.uc_link = &scheduler;
        fiber.done = false;
        makecontext(&fiber.context, run_fiber, 0);
    }
    for (unsigned done = 0; done == 0;) {
        for (unsigned turn = 0; turn < THREADS; turn++) {
            threadIdx.x = thread_at(turn);
            swapcontext(&scheduler, &fibers[threadIdx.x].context);
            done += fibers[threadIdx.x].done;
        }
        // Some threads would wait for ever at a barrier that the others never reach.
        if (done % THREADS) abort();
    }
}

void run_block() {
    if (running.has_barriers) return run_block_with_barriers();
    for (unsigned turn = 0; turn < THREADS; turn++) {
        threadIdx.x = thread_at(turn);
        running.entry(argument);
    }
}

size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

void run_grid(unsigned blocks, unsigned rows) {
    // A grid that is too small makes the kernels loop, as they do on very large operands.
    gridDim = {++launches % 3 == 0 ? (blocks + 1) / 2 : blocks, rows};
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
    }
}

// Runs a call that needs a context.
template <class Call> int in_context(Call call) {
    std::lock_guard<std::mutex> lock(gpu);
    return current_context ? call() : INVALID_CONTEXT;
}

// Runs a call that also waits for the stream.
template <class Call> int after_stream(Call call) {
    return in_context([&] {
        for (auto& work : stream) work();
        stream.clear();
        return call();
    });
}

bool inside(const Ranges& ranges, char* start, size_t size) {
    auto next = ranges.upper_bound(start);
    return next != ranges.begin() && (--next, start + size <= next->first + next->second);
}

bool touches(const Ranges& ranges, char* start, size_t size) {
    auto next = ranges.lower_bound(start + size);
    return next != ranges.begin() && (--next, start < next->first + next->second);
}

// NVIDIA documents that the host's side of a copy is pinned wholly or not at all.
int copy(char* to, char* from, size_t size, char* on_gpu, char* on_host) {
    return after_stream([&] {
        bool mixed = touches(pins, on_host, size) && !inside(pins, on_host, size);
        if (mixed || !inside(allocations, on_gpu, size)) return INVALID_VALUE;
        return memcpy(to, from, size), SUCCESS;
    });
}

template <class T> int answer(T* to, T value) {
    *to = value;
    return SUCCESS;
}

void* const CONTEXT = &gpu;

}  // namespace

extern "C" {

void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

// A program is the path of its source; its "PTX" is the path of a shared library.
int nvrtcCreateProgram(std::string** program, const char* source, const char*, int, void*, void*) {
    static std::atomic<int> programs;
    std::string name = std::to_string(getpid()) + "-" + std::to_string(programs++);
    *program = new std::string(name + ".so");
    std::ofstream(getenv("MOCK_CUDA_DIR") + ("/" + name) + ".so.cpp") << source;
    return SUCCESS;
}

int nvrtcCompileProgram(std::string* program, int, const char**) {
    std::string command =
        "cd \"$MOCK_CUDA_DIR\" && c++ -std=c++17 -shared -fPIC -nostdlib -include device.h -Wall "
        "-Werror -Wno-unknown-pragmas -ffp-contract=off -fsanitize=alignment,bounds,shift "
        "-fsanitize-undefined-trap-on-error -o " + *program + " " + *program + ".cpp " +
        "-L. -l:libcuda.so -lgcc";
    return system(command.c_str()) == 0 ? SUCCESS : COMPILATION;
}

int nvrtcGetPTXSize(std::string* program, size_t* size) { return answer(size, program->size() + 1); }
int nvrtcGetPTX(std::string* program, char* ptx) { return strcpy(ptx, program->c_str()), SUCCESS; }
int nvrtcGetProgramLogSize(std::string*, size_t* size) { return answer<size_t>(size, 1); }
int nvrtcGetProgramLog(std::string*, char* log) { return answer(log, '\0'); }
int nvrtcDestroyProgram(std::string** program) { return delete *program, SUCCESS; }

int cuInit(unsigned) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? NO_DEVICE : SUCCESS;
}

int cuDriverGetVersion(int* version) { return answer(version, 13000); }
int cuGetErrorString(int, const char** text) { return answer(text, "an error from the mock"); }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
int cuDeviceGetAttribute(int* value, int, int) { return answer(value, 9); }
int cuDevicePrimaryCtxRetain(void** context, int) { return answer(context, CONTEXT); }
int cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
int cuCtxGetCurrent(void** context) { return answer(context, current_context); }
int cuCtxSetCurrent(void* context) { return answer(&current_context, context); }
int cuCtxSynchronize() { return after_stream([] { return SUCCESS; }); }

int cuModuleLoadData(void** module, const char* name) {
    if (!current_context) return INVALID_CONTEXT;
    if (getenv("MOCK_CUDA_OLD_DRIVER")) return UNSUPPORTED_PTX_VERSION;
    *module = dlopen((getenv("MOCK_CUDA_DIR") + ("/" + std::string(name))).c_str(), RTLD_NOW);
    return *module ? SUCCESS : NOT_FOUND;
}

int cuModuleUnload(void*) { return in_context([] { return SUCCESS; }); }

int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
    if (!current_context) return INVALID_CONTEXT;
    auto entry = reinterpret_cast<void (*)(Argument)>(dlsym(module, name));
    if (!entry) return NOT_FOUND;
    bool reduces = strstr(name, "reduce"), packs = strstr(name, "pack");
    size_t argument_size = reduces ? 40 : packs ? 152 : 88;
    return answer(kernel, new Kernel{entry, argument_size, reduces || strstr(name, "transpose")});
}

int cuLaunchKernel(Kernel* kernel, unsigned blocks, unsigned rows, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned, void*, void** arguments, void**) {
    if (threads != THREADS || blocks == 0 || rows == 0) return INVALID_VALUE;
    Argument given{};
    memcpy(&given, arguments[0], kernel->argument_size);
    return in_context([&] {
        stream.push_back([=] { running = *kernel, argument = given, run_grid(blocks, rows); });
        return SUCCESS;
    });
}

// An allocation ends at a page that faults, and starts out as rubbish.
int cuMemAlloc_v2(char** address, size_t size) {
    if (size == 0) return INVALID_VALUE;
    size_t usable = whole_pages(size);
    void* start = mmap(nullptr, usable + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
    *address = static_cast<char*>(memset(start, 0xa5, usable)) + usable - size;
    return in_context([&] { return answer(&allocations[*address], size); });
}

int cuMemFree_v2(char* address) {
    return after_stream([&] {
        size_t size = allocations.at(address), usable = whole_pages(size);
        allocations.erase(address);
        return munmap(address + size - usable, usable + PAGE) ? INVALID_VALUE : SUCCESS;
    });
}

int cuMemsetD8_v2(void* to, char value, size_t size) {
    return in_context([&] { return stream.push_back([=] { memset(to, value, size); }), SUCCESS; });
}

int cuMemcpyHtoD_v2(char* to, char* from, size_t size) { return copy(to, from, size, to, from); }
int cuMemcpyDtoH_v2(char* to, char* from, size_t size) { return copy(to, from, size, from, to); }

int cuMemcpyDtoD_v2(char* to, char* from, size_t size) {
    return in_context([&] {
        if (!inside(allocations, to, size) || !inside(allocations, from, size)) return INVALID_VALUE;
        return stream.push_back([=] { memcpy(to, from, size); }), SUCCESS;
    });
}

int cuMemHostRegister_v2(char* start, size_t size, unsigned) {
    if (size == 0) return INVALID_VALUE;
    return in_context([&]() -> int {
        return touches(pins, start, size) ? ALREADY_REGISTERED : answer(&pins[start], size);
    });
}

int cuMemHostUnregister(char* start) {
    return in_context([&] { return pins.erase(start) ? SUCCESS : NOT_REGISTERED; });
}

int cuMemHostGetDevicePointer_v2(void** address, void* host, unsigned) {
    return in_context([&] { return answer(address, host); });
}

int cuEventCreate(Clock::time_point** event, unsigned) {
    return in_context([&] { return answer(event, new Clock::time_point); });
}

int cuEventRecord(Clock::time_point* event, void*) {
    return after_stream([&] { return answer(event, Clock::now()); });
}

int cuEventSynchronize(Clock::time_point*) { return in_context([] { return SUCCESS; }); }
int cuEventDestroy_v2(Clock::time_point* event) { return in_context([&] { return delete event, SUCCESS; }); }

int cuEventElapsedTime_v2(float* ms, Clock::time_point* start, Clock::time_point* end) {
    return in_context([&] { return answer(ms, std::chrono::duration<float, std::milli>(*end - *start).count()); });
}

}  // extern "C"
