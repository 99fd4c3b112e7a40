// cuDNN's convolutions of float32, with images as NHWC and filters as OHWI.
#include <vector>

#include "libraries.h"

namespace standin {

enum {
  CUDNN_NOT_INITIALIZED = 1001,
  CUDNN_BAD_PARAM = 2000,
  CUDNN_NOT_SUPPORTED = 3000,
  CUDNN_EXECUTION_FAILED = 5000
};
enum { DATA_FLOAT = 0, TENSOR_NHWC = 1, CROSS_CORRELATION = 1, FMA_MATH = 3 };
static const size_t WORKSPACE_BYTES = 1000;

/** Of images, or of a filter, whose `n` counts output channels. */
struct Lengths {
  int64_t n, c, h, w;

  int64_t size() const { return n * c * h * w; }
  int64_t pixel(int64_t image, int64_t row, int64_t column) const { return ((image * h + row) * w + column) * c; }
};

struct Slide {
  int padding, stride, dilation;

  int64_t outputLength(int64_t input, int64_t window) const {
    int64_t room = input + 2 * padding - ((window - 1) * dilation + 1);
    return room < 0 ? 0 : room / stride + 1;
  }
  int64_t source(int64_t output, int64_t tap) const { return output * stride - padding + tap * dilation; }
};

struct Convolution {
  Slide rows, columns;
  /** Any but FMA_MATH means tf32, the default included. */
  int math;
};

static Table<Session> dnnSessions("libraryHandles", CUDNN_BAD_PARAM);
static Table<Lengths> tensors("descriptors", CUDNN_BAD_PARAM), filters("descriptors", CUDNN_BAD_PARAM);
static Table<Convolution> convolutions("descriptors", CUDNN_BAD_PARAM);

/** Which of the three a call computes from the other two. */
enum Role { X, W, Y };

struct Problem {
  Lengths lengths[3];
  Convolution convolution;
};

static Problem problemOf(Handle xHandle, Handle wHandle, Handle yHandle, Handle convolution) {
  const Lengths x = *tensors[xHandle], w = *filters[wHandle], y = *tensors[yHandle];
  const Convolution how = *convolutions[convolution];
  require(x.size() && w.size() && y.size() && how.rows.stride, CUDNN_BAD_PARAM, "a descriptor has not been set");
  require(x.n == y.n && x.c == w.c && w.n == y.c && y.h == how.rows.outputLength(x.h, w.h) &&
              y.w == how.columns.outputLength(x.w, w.w),
          CUDNN_BAD_PARAM, "the descriptors do not agree");
  if (value("refuseConvolutions")) throw Failure{CUDNN_NOT_SUPPORTED};
  return {{x, w, y}, how};
}

/** Adds every term to `values[result]`. */
static void accumulate(const Problem &problem, std::vector<double> (&values)[3], Role result) {
  const auto &[x, w, y] = problem.lengths;
  for (int64_t at = 0; at < y.n * y.h * y.w; at++)
    for (int64_t tap = 0; tap < w.h * w.w; tap++) {
      const int64_t row = problem.convolution.rows.source(at / y.w % y.h, tap / w.w);
      const int64_t column = problem.convolution.columns.source(at % y.w, tap % w.w);
      if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
      double *pixel = &values[X][x.pixel(at / y.w / y.h, row, column)];
      for (int64_t k = 0; k < y.c; k++) {
        double *weights = &values[W][w.pixel(k, tap / w.w, tap % w.w)], &output = values[Y][at * y.c + k];
        for (int64_t i = 0; i < x.c; i++) {
          if (result == X) pixel[i] += weights[i] * output;
          else if (result == W) weights[i] += pixel[i] * output;
          else output += pixel[i] * weights[i];
        }
      }
    }
}

static void convolve(Handle handle, const Problem &problem, Role result, const Address (&addresses)[3],
                     Operand workspace, float alpha, float beta) {
  const Session session = *dnnSessions[handle];
  Operand operands[3];
  for (Role role : {X, W, Y}) operands[role] = {addresses[role], sizeof(float) * problem.lengths[role].size()};
  require(workspace.bytes >= WORKSPACE_BYTES, CUDNN_BAD_PARAM, "the workspace is too small");
  for (Role role : {X, W, Y})
    require(!workspace.overlaps(operands[role]) && (role == result || !operands[role].overlaps(operands[result])),
            CUDNN_BAD_PARAM, "the result or the workspace overlaps an operand");
  auto work = [=] {
    workspace.scribble(*session.card);
    std::vector<double> values[3];
    for (Role role : {X, W, Y}) {
      const float *given = operands[role].on<float>(*session.card);
      values[role].resize(problem.lengths[role].size());
      for (size_t i = 0; role != result && i < values[role].size(); i++)
        values[role][i] = problem.convolution.math == FMA_MATH ? given[i] : toTf32(given[i]);
    }
    accumulate(problem, values, result);
    float *target = operands[result].on<float>(*session.card);
    for (double sum : values[result]) *target = alpha * sum + (beta == 0 ? 0 : beta * *target), target++;
    value("convolutions")++;
  };
  throughDriver(CUDNN_EXECUTION_FAILED, [&] { enqueue(session.stream, "a convolution", work); });
}

EXPORT size_t cudnnGetCudartVersion() { return 13000; }

EXPORT int cudnnCreate(Handle *handle) {
  return call(__func__, [&] {
    *handle = dnnSessions.add({throughDriver(CUDNN_NOT_INITIALIZED, [] { return &currentCard(); })});
  });
}

EXPORT int cudnnDestroy(Handle handle) {
  return call(__func__, [&] {
    drain(*dnnSessions[handle]->card);
    dnnSessions.remove(handle);
  });
}

EXPORT int cudnnSetStream(Handle handle, Handle stream) {
  return call(__func__, [&] { dnnSessions[handle]->stream = stream; });
}

#define DESCRIPTOR(Kind, table)                                  \
  EXPORT int cudnnCreate##Kind##Descriptor(Handle *descriptor) { \
    return call(__func__, [&] { *descriptor = table.add({}); }); \
  }                                                              \
  EXPORT int cudnnDestroy##Kind##Descriptor(Handle descriptor) { \
    return call(__func__, [&] { table.remove(descriptor); });    \
  }
DESCRIPTOR(Tensor, tensors)
DESCRIPTOR(Filter, filters)
DESCRIPTOR(Convolution, convolutions)

static Lengths checkedLengths(int format, int type, Lengths lengths) {
  require(format == TENSOR_NHWC && type == DATA_FLOAT, CUDNN_NOT_SUPPORTED, "the stand-in lacks this format or type");
  require(lengths.n > 0 && lengths.c > 0 && lengths.h > 0 && lengths.w > 0, CUDNN_BAD_PARAM,
          "a length is not positive");
  return lengths;
}

EXPORT int cudnnSetTensor4dDescriptor(Handle descriptor, int format, int type, int n, int c, int h, int w) {
  return call(__func__, [&] { *tensors[descriptor] = checkedLengths(format, type, {n, c, h, w}); });
}

EXPORT int cudnnSetFilter4dDescriptor(Handle descriptor, int type, int format, int k, int c, int h, int w) {
  return call(__func__, [&] { *filters[descriptor] = checkedLengths(format, type, {k, c, h, w}); });
}

EXPORT int cudnnSetConvolution2dDescriptor(Handle descriptor, int padH, int padW, int strideH, int strideW,
                                           int dilationH, int dilationW, int mode, int type) {
  return call(__func__, [&] {
    require(mode == CROSS_CORRELATION && type == DATA_FLOAT, CUDNN_NOT_SUPPORTED,
            "the stand-in lacks this mode or type");
    require(padH >= 0 && padW >= 0 && strideH > 0 && strideW > 0 && dilationH > 0 && dilationW > 0, CUDNN_BAD_PARAM,
            "a padding, stride or dilation is out of range");
    convolutions[descriptor]->rows = {padH, strideH, dilationH};
    convolutions[descriptor]->columns = {padW, strideW, dilationW};
  });
}

EXPORT int cudnnSetConvolutionMathType(Handle descriptor, int math) {
  return call(__func__, [&] { convolutions[descriptor]->math = math; });
}

// The three passes differ in which operands come first and second, and in which is the result.
#define PASS(Name, first, second, result, RESULT)                                                                      \
  EXPORT int cudnnGetConvolution##Name##WorkspaceSize(Handle handle, Handle first, Handle second, Handle convolution,  \
                                                      Handle result, int, size_t *bytes) {                             \
    return call(__func__, [&] {                                                                                        \
      dnnSessions[handle];                                                                                             \
      problemOf(x, w, y, convolution);                                                                                 \
      *bytes = WORKSPACE_BYTES;                                                                                        \
    });                                                                                                                \
  }                                                                                                                    \
  EXPORT int cudnnConvolution##Name(Handle handle, const float *alpha, Handle first, Address first##At, Handle second, \
                                    Address second##At, Handle convolution, int, Address workspace, size_t bytes,      \
                                    const float *beta, Handle result, Address result##At) {                            \
    return call(__func__, [&] {                                                                                        \
      convolve(handle, problemOf(x, w, y, convolution), RESULT, {xAt, wAt, yAt}, {workspace, bytes}, *alpha, *beta);   \
    });                                                                                                                \
  }
PASS(Forward, x, w, y, Y)
PASS(BackwardData, w, y, x, X)
PASS(BackwardFilter, x, y, w, W)

}  // namespace standin
