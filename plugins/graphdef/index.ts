// tensoryard/plugins/graphdef
export {};
