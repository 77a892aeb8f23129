// NVRTC's interface, which passes the source through, and the host compiler that then takes it.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "emulator.h"

void* emulator::compile(const std::string& source) {
    const std::string text = "#define IS_KERNEL\n#include \"device.h\"\n" + source;
    // Kept between runs, until the emulator is built again.
    const std::string library = OUT "/module-" + std::to_string(std::hash<std::string>()(text + __DATE__ __TIME__));
    if (access(library.c_str(), R_OK) != 0) {
        static std::atomic<int> drafts;
        const std::string draft = library + "." + std::to_string(getpid()) + "." + std::to_string(++drafts);
        std::ofstream(draft + ".cpp") << text;
        // A GPU faults on a misaligned access, so here it traps, as do a bad index and a division by zero.
        // Only the persistent kernel runs for long enough to repay an optimiser.
        const std::string level = source.find("KERNEL(persistent") == source.npos ? "0" : "1";
        const std::string command = CXX " -std=c++17 -O" + level + " -shared -fPIC -fno-strict-aliasing -I'" SOURCES "'"
            " -fsanitize=alignment,bounds,integer-divide-by-zero -fsanitize-undefined-trap-on-error"
            " '" + draft + ".cpp' '" OUT "/libcuda.so.1' -o '" + draft + "'";
        if (system(command.c_str()) != 0 || rename(draft.c_str(), library.c_str()) != 0) return {};
        remove((draft + ".cpp").c_str());
    }
    return dlopen(library.c_str(), RTLD_NOW);
}

namespace {
constexpr int SUCCESS = 0, UNSERVED = 4;
using Program = const std::string*;
}  // namespace

extern "C" {
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, SUCCESS; }
int nvrtcGetSupportedArchs(int* architectures) { return *architectures = 90, SUCCESS; }
int nvrtcCreateProgram(Program* program, const char* source, const char*, int, const char**, const char**) {
    return *program = new std::string(source), SUCCESS;
}
int nvrtcDestroyProgram(Program* program) { return delete *program, SUCCESS; }
int nvrtcCompileProgram(Program, int, const char**) { return SUCCESS; }
int nvrtcGetProgramLogSize(Program, size_t* size) { return *size = 1, SUCCESS; }
int nvrtcGetProgramLog(Program, char* log) { return *log = 0, SUCCESS; }
int nvrtcGetCUBINSize(Program program, size_t* size) { return *size = program->size() + 1, SUCCESS; }
int nvrtcGetCUBIN(Program program, char* image) { return strcpy(image, program->c_str()), SUCCESS; }
int nvrtcGetPTXSize(Program, size_t*) { return UNSERVED; }
int nvrtcGetPTX(Program, char*) { return UNSERVED; }
}
