// tensoryard/plugins/onnx: ONNX models, in and out, and ONNX Runtime as a device.
export {};
