// tensoryard/testing: checks for the authors of ops, gradients and devices.
export * from './gradients.js';
