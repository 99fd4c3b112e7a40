// Preloaded on a WebGPU device's thread. It gets Dawn's null backend, which takes every command and computes nothing.
const dawn = module.require('webgpu');
const instance = dawn.create(['backend=null']);
const { requestAdapter } = dawn.globals.GPU.prototype;
dawn.globals.GPU.prototype.requestAdapter = (options) => requestAdapter.call(instance, options);
