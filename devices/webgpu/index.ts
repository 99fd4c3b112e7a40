// tensoryard/devices/webgpu
export {};
