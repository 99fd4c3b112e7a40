// The rows of the benchmark: what each does, and the file and function that measure it. A function gives one result,
// or yields one for each line of its row.
export const ROWS = {
  dispatch: ['Add two 4-element tensors, and dispose of the sum', 'overhead', 'dispatch'],
  wrapped: ['The same through a wrapper that passes ops on', 'overhead', 'wrapped'],
  'fan-out': ['The same on a parallel device of two', 'overhead', 'fanOut'],
  worker: ['A chain of 10,000 tiny ops on a plugin in a worker', 'transport', 'worker'],
  process: ['The same in a child process', 'transport', 'childProcess'],
  'matmul-1': ['1024 cubed, on one thread', 'matmul', 'matmul1'],
  matmul: ['1024 cubed', 'matmul', 'matmul'],
  'matmul-shapes': ['2048 cubed, and the products of row gpt', 'cpu', 'matmulShapes'],
  scaling: ['matmul-1 on a parallel device of two', 'matmul', 'scaling'],
  'all-reduce': ['16 MB on each of two CPU devices', 'transport', 'allReduce'],
  gelu: ['The tanh form on 4M elements, compiled', 'kernels', 'gelu'],
  softmax: ['1024 x 1024', 'kernels', 'softmax'],
  conv: ['8x56x56x64 by 3x3x64x64, SAME', 'kernels', 'conv'],
  'conv-32': ['Row conv on a batch of 32', 'cpu', 'conv32'],
  train: ['An SGD step of an MLP 784-512-512-10, batch 256, compiled', 'train', 'train'],
  gpt: ['An Adam step of a GPT', 'cpu', 'gpt'],
  serial: ['The time in a step of row gpt in which fewer than two threads work', 'launches', 'serial'],
  kernels: ['Launches in an Adam step of a GPT: 6 layers, width 384, 32 x 256 tokens', 'launches', 'kernels'],
  mesh: ['Row gpt, data-parallel on two CPU devices', 'mesh', 'gpt'],
  'mesh-op': ['Row fan-out on a mesh of two', 'mesh', 'tinyAdd'],
  decode: ['One token through 100M weights, in each dtype', 'decode', 'decode'],
  'tfjs-model': ['MobileNetV2 through the TF.js bridge', 'tfjs', 'tfjsModel'],
  onnx: ['ONNX models', 'onnx', 'onnx'],
  'new-shape': [
    "The event loop's time in the first call of row onnx's OCR model at each new width, from 264 to 376",
    'onnx',
    'newShape',
  ],
  gpu: ['512 cubed and read back, on one WebGPU adapter', 'gpu', 'gpu'],
  'null-backend': ["One dispatch on Dawn's null backend, which computes nothing", 'gpu', 'nullBackend'],
  remote: ['A chain of tiny ops on a cluster task', 'remote', 'remote'],
  start: ['Start Node, import, make a context, run one op, exit', 'process', 'start'],
  memory: ['Resident memory over a million ops, and over 1,000 training steps', 'process', 'memory'],
  growth: ['Ten times the ops, tensors, graph nodes or devices', 'growth', 'growth'],
  threads: ['Products, convolution and training, at each number of threads', 'cpu', 'threads'],
  cuda: ['The CUDA device on a card', 'card', 'cuda'],
  webgpu: ['The WebGPU device on a card', 'card', 'webgpu'],
};

/** These need special hardware, so they run only when named, and are recorded apart from the others. */
export const RECORDED_APART = ['threads', 'cuda', 'webgpu'];

export const USUAL_ROWS = Object.keys(ROWS).filter((row) => !RECORDED_APART.includes(row));

export const WITH_LINES = ['matmul-shapes', 'onnx', ...RECORDED_APART];
