// tensoryard: the SDK, and a context with the default devices.
import { cpuDevice, MAX_THREADS, threadsEach } from './devices/cpu/index.js';
import { blas, type BlasOptions } from './plugins/blas/index.js';
import { checkOptions, Context, DISPATCH_OPTIONS, option, type DispatchOptions, type Plugin } from './sdk/index.js';

export * from './sdk/index.js';

export interface ContextOptions extends DispatchOptions {
  /** How many CPU devices there are, from `CPU:0` on. Default: 1. */
  readonly cpus?: number;
  /** Threads of each CPU device. Default: the machine's cores, shared among them. */
  readonly threads?: number;
  /** Used in order, after the CPU devices are there. */
  readonly plugins?: readonly Plugin[];
  /** Native code for large products: whatever the machine can run, none, or a library that must work. Default: `auto`. */
  readonly blas?: 'auto' | false | Omit<BlasOptions, 'threads'>;
}

const OPTIONS = {
  cpus: option.integer(1, 256),
  threads: option.integer(1, MAX_THREADS),
  plugins: option.array,
  blas: option.rule(
    "'auto', false or { path }",
    (value) => value === 'auto' || value === false || option.object.accepts(value),
  ),
  ...DISPATCH_OPTIONS,
};

/** A context with its CPU devices. It starts no thread until an op is large enough to need one. */
export async function createContext(options?: ContextOptions): Promise<Context> {
  checkOptions('createContext', options, OPTIONS);
  const { cpus = 1, threads = threadsEach(cpus), plugins = [], blas: native = 'auto', ...rest } = options ?? {};
  const defaults = native === false ? [] : [blas({ threads, ...(native === 'auto' ? {} : native) })];
  const dispatch = Object.fromEntries(Object.entries(rest).filter(([name]) => name in DISPATCH_OPTIONS));
  const context = await Context.create(cpuDevice({ name: 'CPU:0', threads }), dispatch);
  try {
    for (let index = 1; index < cpus; index++) await context.register(cpuDevice({ name: `CPU:${index}`, threads }));
    for (const plugin of [...defaults, ...plugins]) await context.use(plugin);
    return context;
  } catch (error) {
    await context.close();
    throw error;
  }
}
