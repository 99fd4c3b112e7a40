// The rows of the benchmark: what each does, and the file and function that measure it.
export const ROWS = {
  dispatch: ['Add two 4-element tensors, and dispose of the sum', 'overhead', 'dispatch'],
  wrapped: ['The same through a wrapper that passes ops on', 'overhead', 'wrapped'],
  'fan-out': ['The same on a parallel device of two', 'overhead', 'fanOut'],
  worker: ['A chain of 10,000 tiny ops on a plugin in a worker', 'transport', 'worker'],
  'matmul-1': ['1024 cubed, on one thread', 'matmul', 'matmul1'],
  matmul: ['1024 cubed', 'matmul', 'matmul'],
  scaling: ['matmul-1 on a parallel device of two', 'matmul', 'scaling'],
  'all-reduce': ['16 MB on each of two CPU devices', 'transport', 'allReduce'],
  gelu: ['The tanh form on 4M elements, compiled', 'kernels', 'gelu'],
  softmax: ['1024 x 1024', 'kernels', 'softmax'],
  conv: ['8x56x56x64 by 3x3x64x64, SAME', 'kernels', 'conv'],
  train: ['An SGD step of an MLP 784-512-512-10, batch 256, compiled', 'train', 'train'],
  start: ['Start Node, import, make a context, run one op, exit', 'process', 'start'],
  memory: ['Resident memory over a million ops, and over 1,000 training steps', 'process', 'memory'],
  growth: ['Ten times the ops, tensors, graph nodes or devices', 'growth', 'growth'],
};
