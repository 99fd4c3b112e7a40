// What programs say to the ONNX Runtime device. These types do not need onnxruntime-node.
import { THREAD_OPTIONS } from '../../../devices/worker/index.js';
import { option } from '../../../sdk/index.js';

/** A name such as `cpu`, `cuda` or `webgpu`, or an object with that name and the provider's own options. */
export type ExecutionProvider = string | { readonly name: string; readonly [option: string]: unknown };

export interface EngineOptions {
  /** In order of preference. The engine's CPU provider runs what they do not. Default: `['cpu']`. */
  readonly executionProviders?: readonly ExecutionProvider[];
  /** How many threads the CPU provider may use for one op. Default: one for each core. */
  readonly threads?: number;
}

export interface OnnxruntimeOptions extends EngineOptions {
  /** Default: `ORT:0`. */
  readonly name?: string;
  /** The device is lost if one compilation or run takes longer. Default: the context's `timeoutMs`. */
  readonly timeoutMs?: number;
  /** Node options for its process. Default: none. */
  readonly execArgv?: readonly string[];
  /** Variables to set for its process, such as `CUDA_VISIBLE_DEVICES`. One that is undefined is removed. */
  readonly env?: Readonly<Record<string, string | undefined>>;
}

export const nameOf = (provider: ExecutionProvider): string =>
  typeof provider === 'string' ? provider : provider.name;

export const OPTIONS = {
  ...THREAD_OPTIONS,
  executionProviders: option.listOf(
    option.rule(
      "a name such as 'cpu', or an object such as { name: 'cuda', deviceId: 0 }",
      (provider) => typeof nameOf((provider ?? {}) as ExecutionProvider) === 'string',
    ),
  ),
  threads: option.integer(1, 1024),
  env: option.object,
};
