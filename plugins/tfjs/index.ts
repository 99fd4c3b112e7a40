// tensoryard/plugins/tfjs
export {};
