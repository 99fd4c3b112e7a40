// cuBLAS's products of column-major matrices, in float32, tf32, float64 and the 16-bit floats.
#include <cmath>
#include <vector>

#include "libraries.h"

namespace standin {

enum { CUBLAS_NOT_INITIALIZED = 1, CUBLAS_INVALID_VALUE = 7, CUBLAS_EXECUTION_FAILED = 13, CUBLAS_NOT_SUPPORTED = 15 };
enum { R_32F = 0, R_64F = 1, R_16F = 2, R_16BF = 14, COMPUTE_32F = 68, COMPUTE_64F = 70, COMPUTE_TF32 = 77 };
enum { DISALLOW_REDUCED_PRECISION_REDUCTION = 16 };

/** A 16-bit float with so many bits of fraction. It converts by arithmetic, and so shares no method with the kernels. */
template <int FRACTION>
struct Half {
  static constexpr int TOP = 0x7fff >> FRACTION, BIAS = TOP / 2;
  uint16_t bits;

  Half(double x) {
    const int exponent = std::max(std::ilogb(x), 1 - BIAS);
    if (!std::isfinite(x) || exponent > BIAS) bits = TOP << FRACTION | (x != x) << (FRACTION - 1);
    else bits = ((exponent + BIAS - 1) << FRACTION) + int(std::rint(std::ldexp(std::fabs(x), FRACTION - exponent)));
    bits |= std::signbit(x) << 15;
  }

  operator double() const {
    const int exponent = (bits & 0x7fff) >> FRACTION, fraction = bits & ((1 << FRACTION) - 1);
    double size = std::ldexp(fraction + (exponent ? 1 << FRACTION : 0), std::max(exponent, 1) - BIAS - FRACTION);
    if (exponent == TOP) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
  }
};

static Table<Session> blasSessions("libraryHandles", CUBLAS_NOT_INITIALIZED);

/** A batch of matrices, with `rows` and `columns` as they are after any transposition. */
struct Matrices {
  Address address;
  int64_t rows, columns, leading, stride;
  bool isTransposed;

  int64_t offset(int64_t batch, int64_t row, int64_t column) const {
    return batch * stride + (isTransposed ? column + row * leading : row + column * leading);
  }

  template <class T>
  Operand operand(int64_t batches) const {
    require(leading >= std::max<int64_t>(1, isTransposed ? columns : rows), CUBLAS_INVALID_VALUE,
            "a leading dimension is too small");
    require(stride >= 0, CUBLAS_INVALID_VALUE, "a stride is negative");
    return {address, rows && columns && batches ? sizeof(T) * (offset(batches - 1, rows - 1, columns - 1) + 1) : 0};
  }
};

template <class T>
static void multiply(Session session, Matrices a, Matrices b, Matrices c, int batches, double alpha, double beta,
                     bool isTf32) {
  const Operand left = a.operand<T>(batches), right = b.operand<T>(batches), result = c.operand<T>(batches);
  const Operand workspace{session.workspace, session.workspaceBytes};
  require(!result.overlaps(left) && !result.overlaps(right), CUBLAS_INVALID_VALUE, "the result overlaps a factor");
  require(batches < 2 || !result.bytes || c.stride >= c.rows, CUBLAS_INVALID_VALUE, "the results overlap each other");
  auto work = [=] {
    workspace.scribble(*session.card);
    const T *x = left.on<T>(*session.card), *y = right.on<T>(*session.card);
    T *z = result.on<T>(*session.card);
    auto factor = [&](T element) -> double { return isTf32 ? toTf32(element) : double(element); };
    std::vector<double> packed(a.rows * a.columns), sums;
    for (int batch = 0; batch < batches; batch++) {
      for (int64_t k = 0; k < a.columns; k++)
        for (int64_t i = 0; i < a.rows; i++) packed[k * a.rows + i] = factor(x[a.offset(batch, i, k)]);
      for (int64_t j = 0; j < c.columns; j++) {
        sums.assign(c.rows, 0);
        for (int64_t k = 0; k < a.columns; k++) {
          const double scale = factor(y[b.offset(batch, k, j)]), *column = packed.data() + k * a.rows;
          for (int64_t i = 0; i < c.rows; i++) sums[i] += column[i] * scale;
        }
        for (int64_t i = 0; i < c.rows; i++) {
          T &element = z[c.offset(batch, i, j)];
          element = alpha * sums[i] + (beta == 0 ? 0 : beta * element);
        }
      }
    }
    value("products")++;
  };
  throughDriver(CUBLAS_EXECUTION_FAILED, [&] { enqueue(session.stream, "a product", work); });
}

EXPORT int cublasCreate_v2(Handle *handle) {
  return call(__func__, [&] {
    *handle = blasSessions.add({throughDriver(CUBLAS_NOT_INITIALIZED, [] { return &currentCard(); })});
  });
}

EXPORT int cublasDestroy_v2(Handle handle) {
  return call(__func__, [&] {
    drain(*blasSessions[handle]->card);
    blasSessions.remove(handle);
  });
}

EXPORT int cublasSetMathMode(Handle handle, int mode) {
  return call(__func__, [&] { blasSessions[handle]->mathMode = mode; });
}

/** As in cuBLAS, this also forgets the workspace. */
EXPORT int cublasSetStream_v2(Handle handle, Handle stream) {
  return call(__func__, [&] {
    Session &session = *blasSessions[handle];
    session = {session.card, stream, 0, 0, session.mathMode};
  });
}

EXPORT int cublasSetWorkspace_v2(Handle handle, Address workspace, size_t bytes) {
  return call(__func__, [&] {
    require(workspace % 256 == 0, CUBLAS_INVALID_VALUE, "the workspace is not aligned to 256 bytes");
    Session &session = *blasSessions[handle];
    session.workspace = workspace;
    session.workspaceBytes = bytes;
  });
}

EXPORT int cublasGemmStridedBatchedEx(Handle handle, int flipA, int flipB, int m, int n, int k, const void *alpha,
                                      Address a, int aType, int lda, int64_t aStride, Address b, int bType, int ldb,
                                      int64_t bStride, const void *beta, Address c, int cType, int ldc, int64_t cStride,
                                      int batches, int compute, int algorithm) {
  return call(__func__, [&] {
    const Session session = *blasSessions[handle];
    require(m >= 0 && n >= 0 && k >= 0 && batches >= 0, CUBLAS_INVALID_VALUE, "a length is negative");
    require(unsigned(flipA) <= 1 && unsigned(flipB) <= 1, CUBLAS_INVALID_VALUE, "an operation is unknown");
    const bool isSingle = cType == R_32F && (compute == COMPUTE_32F || compute == COMPUTE_TF32);
    const bool isDouble = cType == R_64F && compute == COMPUTE_64F;
    const bool isHalf = (cType == R_16F || (cType == R_16BF && value("capability") >= 80)) && compute == COMPUTE_32F;
    require(aType == cType && bType == cType && (isSingle || isDouble || isHalf) && algorithm == -1,
            CUBLAS_NOT_SUPPORTED, "the stand-in lacks these types or this algorithm");
    require(!isHalf || session.mathMode == DISALLOW_REDUCED_PRECISION_REDUCTION, CUBLAS_NOT_SUPPORTED,
            "in this math mode cuBLAS may add up partial sums in 16 bits");
    auto scale = [&](const void *x) { return isDouble ? *(const double *)x : *(const float *)x; };
    auto *run = isSingle ? multiply<float> : isDouble ? multiply<double> : multiply<Half<10>>;
    if (cType == R_16BF) run = multiply<Half<7>>;
    run(session, {a, m, k, lda, aStride, flipA == 1}, {b, k, n, ldb, bStride, flipB == 1},
        {c, m, n, ldc, cStride, false}, batches, scale(alpha), scale(beta), compute == COMPUTE_TF32);
  });
}

EXPORT int cublasGemmEx(Handle handle, int flipA, int flipB, int m, int n, int k, const void *alpha, Address a,
                        int aType, int lda, Address b, int bType, int ldb, const void *beta, Address c, int cType,
                        int ldc, int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, flipA, flipB, m, n, k, alpha, a, aType, lda, 0, b, bType, ldb, 0, beta, c,
                                    cType, ldc, 0, 1, compute, algorithm);
}

}  // namespace standin
