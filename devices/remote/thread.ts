// The device's thread.
export {};
