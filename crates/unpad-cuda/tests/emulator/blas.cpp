// cuBLAS's product, as its manual defines it: column-major, with leading dimensions.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "emulator.h"

namespace {
enum Status { SUCCESS = 0, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
enum Type { REAL_32F = 0, REAL_16F = 2, REAL_16BF = 14 };
constexpr int COMPUTE_32F = 68, DISALLOW_REDUCED_PRECISION_REDUCTION = 16;
// On an H100.
constexpr size_t ADVISED_WORKSPACE_BYTES = 32 << 20;

struct Handle {
    void* stream;
    void* workspace;
    size_t workspace_bytes;
};

float element(const void* matrix, Type type, size_t index) {
    if (type == REAL_32F) return static_cast<const float*>(matrix)[index];
    const uint16_t bits = static_cast<const uint16_t*>(matrix)[index];
    return type == REAL_16F ? emulator::widen_half(bits) : __builtin_bit_cast(float, uint32_t(bits) << 16);
}

// `[count, depth]`, row-major, from a column-major matrix whose columns run along the depth if `depth_first`.
std::vector<float> lines(const void* matrix, Type type, size_t leading, bool depth_first, size_t count, size_t depth) {
    std::vector<float> values;
    for (size_t line = 0; line < count; ++line) {
        for (size_t k = 0; k < depth; ++k) {
            values.push_back(element(matrix, type, depth_first ? line * leading + k : k * leading + line));
        }
    }
    return values;
}
}  // namespace

extern "C" {
Status cublasCreate_v2(Handle** handle) { return *handle = new Handle{}, SUCCESS; }

// Any other mode could round f32 products to fewer bits.
Status cublasSetMathMode(Handle*, int mode) { return mode & ~DISALLOW_REDUCED_PRECISION_REDUCTION ? NOT_SUPPORTED : SUCCESS; }

Status cublasSetStream_v2(Handle* handle, void* stream) { return *handle = {stream, nullptr, 0}, SUCCESS; }

Status cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t bytes) {
    if (reinterpret_cast<uintptr_t>(workspace) % 256) return INVALID_VALUE;
    return *handle = {handle->stream, workspace, bytes}, SUCCESS;
}

Status cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha,
                    const void* a, Type a_type, int lda, const void* b, Type b_type, int ldb, const float* beta,
                    float* c, Type c_type, int ldc, int compute, int) {
    if (a_type != b_type || c_type != REAL_32F || compute != COMPUTE_32F) return NOT_SUPPORTED;
    const bool leading_fit =
        lda >= std::max(1, transpose_a ? k : m) && ldb >= std::max(1, transpose_b ? n : k) && ldc >= std::max(1, m);
    if (!leading_fit || !emulator::accepts(handle->stream) || !handle->workspace) return INVALID_VALUE;
    if (handle->workspace_bytes < ADVISED_WORKSPACE_BYTES) return INVALID_VALUE;
    if (emulator::is_idle) return SUCCESS;
    emulator::record("cublas", {1, 1}, false);
    // Both ends of the workspace, in case they overlap something.
    memset(handle->workspace, 0xff, 256);
    memset(static_cast<char*>(handle->workspace) + handle->workspace_bytes - 256, 0xff, 256);

    const auto rows = lines(a, a_type, lda, transpose_a, m, k), columns = lines(b, b_type, ldb, !transpose_b, n, k);
    for (size_t column = 0; column < size_t(n); ++column) {
        for (size_t row = 0; row < size_t(m); ++row) {
            float sum = 0, &result = c[column * ldc + row];
            for (size_t index = 0; index < size_t(k); ++index) sum += rows[row * k + index] * columns[column * k + index];
            result = *alpha * sum + (*beta == 0 ? 0 : *beta * result);
        }
    }
    return SUCCESS;
}
}
