// Loads onnxruntime-node, and keeps its sessions.
import { createRequire } from 'node:module';
import { availableParallelism } from 'node:os';
import type * as Ort from 'onnxruntime-node';
import { LruCache } from '../../../kit/index.js';
import {
  invalid,
  loadPeer,
  show,
  StatusError,
  statusOf,
  type DeviceProperties,
  type HostTensor,
  type NumericData,
} from '../../../sdk/index.js';
import { faultIn, Writer } from '../export/writer.js';
import { nameOf, type EngineOptions } from './options.js';

/** Each session that uses threads has its own. Of those for eager ops, only enough to hold this many stay open. */
const MAX_EAGER_THREADS = 512;

export interface Session {
  run(feeds: readonly (readonly [string, HostTensor])[]): Promise<Record<string, NumericData>>;
  dispose(): void;
}

export class Engine {
  openSessions = 0;
  readonly properties: DeviceProperties;
  readonly #ort: typeof Ort;
  readonly #options: Required<EngineOptions>;
  /** The values close those sessions. */
  readonly #threaded: LruCache<Uint8Array, () => void>;

  /** Fails unless every provider can run a model. Left to itself, the engine drops one that it does not know. */
  static async open({
    executionProviders = ['cpu'],
    threads = availableParallelism(),
  }: EngineOptions): Promise<Engine> {
    const engine = new Engine(loadEngine(), { executionProviders, threads });
    const known = engine.#ort.listSupportedBackends().map(({ name }) => name);
    const names = executionProviders.map(nameOf);
    const unknown = names.find((name) => !known.includes(name));
    if (unknown !== undefined)
      throw new StatusError(
        'NOT_FOUND',
        `there is no execution provider ${show(unknown)}. On this system onnxruntime-node knows ${known.join(', ')}.`,
      );
    const w = new Writer();
    const x = { name: 'x', dtype: 'float32', shape: [1] } as const;
    const model = w.encode(w.graph([x], () => [{ ...w.add('Neg', [x]), shape: x.shape }]));
    try {
      (await engine.load(model, { isLarge: false, isWhole: false })).dispose();
    } catch (cause) {
      throw new StatusError(
        'UNAVAILABLE',
        `ONNX Runtime cannot start with ${names.join(', ')}: ${statusOf(cause).message.trim().replace(/\.?$/, '.')} ` +
          "Check the provider's options, driver and libraries. Those of cuda and tensorrt need the install script of onnxruntime-node.",
        { cause },
      );
    }
    return engine;
  }

  private constructor(ort: typeof Ort, options: Required<EngineOptions>) {
    this.#ort = ort;
    this.#options = options;
    const { executionProviders, threads } = options;
    this.#threaded = new LruCache(Math.max(8, Math.floor(MAX_EAGER_THREADS / threads)), (close) => close());
    this.properties = {
      model: 'ONNX Runtime',
      driver: ort.env.versions.node,
      executionProviders: executionProviders.map(nameOf).join(', '),
      threads,
    };
  }

  /**
   * @param isLarge It is worth threads.
   * @param isWhole It is more than one op, so it keeps memory for its temporaries between runs.
   */
  async load(model: Uint8Array, { isLarge, isWhole }: Record<'isLarge' | 'isWhole', boolean>): Promise<Session> {
    const { executionProviders, threads } = this.#options;
    const settings: Ort.InferenceSession.SessionOptions = {
      executionProviders,
      intraOpNumThreads: isLarge ? threads : 1,
      enableCpuMemArena: isWhole,
      logSeverityLevel: 4,
      // After a run, its threads would spin on the cores that the next session needs.
      extra: { session: { force_spinning_stop: '1' } },
    };
    const first = await this.#create(model, settings);
    // Only a small model is kept, to open again.
    return this.#keep(first, isLarge && !isWhole && model.length < 2 ** 16 ? model : undefined, settings);
  }

  #keep(
    first: Ort.InferenceSession,
    model: Uint8Array | undefined,
    settings: Ort.InferenceSession.SessionOptions,
  ): Session {
    let session: Ort.InferenceSession | undefined = first;
    const close = (): void => {
      if (!session) return;
      void session.release();
      session = undefined;
      this.openSessions--;
    };
    if (model) this.#threaded.set(model, close);
    return {
      run: async (feeds) => {
        if (model) this.#threaded.set(model, close);
        return this.#run((session ??= await this.#create(model!, settings)), feeds);
      },
      dispose: () => {
        if (model) this.#threaded.delete(model);
        close();
      },
    };
  }

  async #create(model: Uint8Array, settings: Ort.InferenceSession.SessionOptions): Promise<Ort.InferenceSession> {
    const session = await this.#ort.InferenceSession.create(model, settings);
    this.openSessions++;
    return session;
  }

  async #run(session: Ort.InferenceSession, feeds: Parameters<Session['run']>[0]): ReturnType<Session['run']> {
    const tensors = feeds.map(([name, { dtype, shape, data }]) => {
      const tensor = new this.#ort.Tensor(dtype as 'float32', data as Float32Array, shape);
      // Where Node has Float16Array, the constructor makes one of the bits, which the native code then takes for empty.
      return [name, dtype === 'float16' ? Object.defineProperty(tensor, 'data', { value: data }) : tensor];
    });
    try {
      const results = await session.run(Object.fromEntries(tensors) as Record<string, Ort.Tensor>, {
        logSeverityLevel: 4,
      });
      return Object.fromEntries(Object.entries(results).map(([name, tensor]) => [name, dataOf(tensor)]));
    } catch (cause) {
      const { message } = statusOf(cause);
      const fault = faultIn(message);
      if (fault) throw invalid(fault);
      const code = /alloc|out of memory/i.test(message) ? 'RESOURCE_EXHAUSTED' : 'INTERNAL';
      throw new StatusError(code, `ONNX Runtime failed: ${message}`, { cause });
    }
  }
}

function loadEngine(): typeof Ort {
  try {
    const load = (): unknown => createRequire(import.meta.url)('onnxruntime-node');
    const ort = loadPeer('onnxruntimeDevice', 'onnxruntime-node', load) as typeof Ort;
    ort.env.logLevel = 'fatal';
    return ort;
  } catch (cause) {
    const { code, message } = statusOf(cause);
    const hint = message.includes('npm install') ? '. Its CPU provider also installs with --ignore-scripts.' : '';
    throw new StatusError(code, message + hint, { cause });
  }
}

function dataOf({ type, data }: Ort.Tensor): NumericData {
  const values = data as NumericData;
  return type === 'float16' ? new Uint16Array(values.buffer, values.byteOffset, values.length) : values;
}
