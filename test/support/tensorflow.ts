// The Python that has TensorFlow, if one is named. Tests that need it use `describe.skipIf(!HAS_TENSORFLOW)`.
export const PYTHON = process.env.TENSORYARD_TF_PYTHON;
export const HAS_TENSORFLOW = Boolean(PYTHON);

if (!HAS_TENSORFLOW)
  console.warn('The tests that need TensorFlow are skipped. Set TENSORYARD_TF_PYTHON to a Python that has 2.19.');
