// tensoryard/ops: a typed function for each op.
export {};
