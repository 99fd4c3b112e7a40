// tensoryard/devices/remote
export {};
