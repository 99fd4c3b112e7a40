// tensoryard/plugins/graphdef: TensorFlow's frozen graphs, in and out.
export * as wire from './wire/index.js';
