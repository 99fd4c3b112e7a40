// Tensors and variables are recognised by shared symbols, so that a plugin may bring its own copy of the SDK.
export const TENSOR_BRAND: unique symbol = Symbol.for('tensoryard.Tensor');
export const VARIABLE_BRAND: unique symbol = Symbol.for('tensoryard.Variable');

export type Branded = { [TENSOR_BRAND]?: true; [VARIABLE_BRAND]?: true } | null | undefined;
