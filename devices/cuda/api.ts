// The functions and constants of NVIDIA's libraries that the device uses. Tests check them against the headers.
// Each function returns a status, which is 0 for success. Handles and device addresses pass as `uint64`.

export const DRIVER = {
  cuInit: 'uint',
  cuDriverGetVersion: 'void*',
  cuGetErrorName: 'int, void*',
  cuDeviceGetCount: 'void*',
  cuDeviceGet: 'void*, int',
  cuDeviceGetName: 'void*, int, int',
  cuDeviceGetAttribute: 'void*, int, int',
  cuDeviceTotalMem_v2: 'void*, int',
  cuDevicePrimaryCtxRetain: 'void*, int',
  cuDevicePrimaryCtxRelease_v2: 'int',
  cuCtxSetCurrent: 'uint64',
  cuCtxEnablePeerAccess: 'uint64, uint',
  cuMemAlloc_v2: 'void*, size_t',
  cuMemFree_v2: 'uint64',
  cuMemHostAlloc: 'void*, size_t, uint',
  cuMemFreeHost: 'uint64',
  cuMemcpyHtoDAsync_v2: 'uint64, uint64, size_t, uint64',
  cuMemcpyDtoHAsync_v2: 'uint64, uint64, size_t, uint64',
  cuMemcpyPeerAsync: 'uint64, uint64, uint64, uint64, size_t, uint64',
  cuStreamCreate: 'void*, uint',
  cuStreamDestroy_v2: 'uint64',
  cuStreamQuery: 'uint64',
  cuStreamWaitEvent: 'uint64, uint64, uint',
  cuStreamBeginCapture_v2: 'uint64, int',
  cuStreamEndCapture: 'uint64, void*',
  cuEventCreate: 'void*, uint',
  cuEventDestroy_v2: 'uint64',
  cuEventRecord: 'uint64, uint64',
  cuEventQuery: 'uint64',
  cuModuleLoadData: 'void*, void*',
  cuModuleUnload: 'uint64',
  cuModuleGetFunction: 'void*, uint64, str',
  cuLaunchKernel: 'uint64, uint, uint, uint, uint, uint, uint, uint, uint64, uint64, uint64',
  cuGraphInstantiateWithFlags: 'void*, uint64, uint64',
  cuGraphLaunch: 'uint64, uint64',
  cuGraphDestroy: 'uint64',
  cuGraphExecDestroy: 'uint64',
} as const;

export const NVRTC = {
  nvrtcVersion: 'void*, void*',
  nvrtcGetNumSupportedArchs: 'void*',
  nvrtcGetSupportedArchs: 'void*',
  nvrtcCreateProgram: 'void*, str, str, int, void*, void*',
  nvrtcDestroyProgram: 'void*',
  nvrtcCompileProgram: 'uint64, int, const char**',
  nvrtcGetProgramLogSize: 'uint64, void*',
  nvrtcGetProgramLog: 'uint64, void*',
  nvrtcGetCUBINSize: 'uint64, void*',
  nvrtcGetCUBIN: 'uint64, void*',
  nvrtcGetPTXSize: 'uint64, void*',
  nvrtcGetPTX: 'uint64, void*',
} as const;

export const CUBLAS = {
  cublasCreate_v2: 'void*',
  cublasDestroy_v2: 'uint64',
  cublasSetStream_v2: 'uint64, uint64',
  cublasSetWorkspace_v2: 'uint64, uint64, size_t',
  cublasGemmEx:
    'uint64, int, int, int, int, int, void*, uint64, int, int, uint64, int, int, void*, uint64, int, int, int, int',
  cublasGemmStridedBatchedEx:
    'uint64, int, int, int, int, int, void*, uint64, int, int, int64, uint64, int, int, int64, void*, uint64, int, int, int64, int, int, int',
} as const;

const WORKSPACE_SIZE = 'uint64, uint64, uint64, uint64, uint64, int, void*';
const CONVOLVE = 'uint64, void*, uint64, uint64, uint64, uint64, uint64, int, uint64, size_t, void*, uint64, uint64';

export const CUDNN = {
  cudnnCreate: 'void*',
  cudnnDestroy: 'uint64',
  cudnnSetStream: 'uint64, uint64',
  cudnnCreateTensorDescriptor: 'void*',
  cudnnCreateFilterDescriptor: 'void*',
  cudnnCreateConvolutionDescriptor: 'void*',
  cudnnDestroyTensorDescriptor: 'uint64',
  cudnnDestroyFilterDescriptor: 'uint64',
  cudnnDestroyConvolutionDescriptor: 'uint64',
  cudnnSetTensor4dDescriptor: 'uint64, int, int, int, int, int, int',
  cudnnSetFilter4dDescriptor: 'uint64, int, int, int, int, int, int',
  cudnnSetConvolution2dDescriptor: 'uint64, int, int, int, int, int, int, int, int',
  cudnnSetConvolutionMathType: 'uint64, int',
  cudnnGetConvolutionForwardWorkspaceSize: WORKSPACE_SIZE,
  cudnnGetConvolutionBackwardDataWorkspaceSize: WORKSPACE_SIZE,
  cudnnGetConvolutionBackwardFilterWorkspaceSize: WORKSPACE_SIZE,
  cudnnConvolutionForward: CONVOLVE,
  cudnnConvolutionBackwardData: CONVOLVE,
  cudnnConvolutionBackwardFilter: CONVOLVE,
} as const;

export const C = {
  CUDA_ERROR_OUT_OF_MEMORY: 2,
  CUDA_ERROR_NO_DEVICE: 100,
  CUDA_ERROR_NOT_READY: 600,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: 76,
  CU_STREAM_NON_BLOCKING: 1,
  CU_STREAM_CAPTURE_MODE_RELAXED: 2,
  CU_EVENT_DISABLE_TIMING: 2,
  CU_MEMHOSTALLOC_DEVICEMAP: 2,

  CUDA_R_32F: 0,
  CUDA_R_64F: 1,
  CUBLAS_STATUS_ALLOC_FAILED: 3,
  CUBLAS_OP_N: 0,
  CUBLAS_OP_T: 1,
  CUBLAS_COMPUTE_32F: 68,
  CUBLAS_COMPUTE_64F: 70,
  CUBLAS_COMPUTE_32F_FAST_TF32: 77,
  CUBLAS_GEMM_DEFAULT: -1,

  CUDNN_DATA_FLOAT: 0,
  CUDNN_TENSOR_NHWC: 1,
  CUDNN_CROSS_CORRELATION: 1,
  CUDNN_DEFAULT_MATH: 0,
  CUDNN_FMA_MATH: 3,
  CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM: 1,
  CUDNN_CONVOLUTION_BWD_DATA_ALGO_1: 1,
  CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1: 1,
} as const;
