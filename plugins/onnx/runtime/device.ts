// The ONNX Runtime device itself, which `onnxruntimeDevice` runs in a child process. A payload is a typed array.
import { STANDARD_PREFIX } from '../../../kit/index.js';
import {
  bytesOf,
  defineDevice,
  sizeOf,
  statusOf,
  type CompilerGraph,
  type HostTensor,
  type NumericData,
  type PhysicalDevice,
} from '../../../sdk/index.js';
import { canTranslate, translate, type Records } from '../export/translate.js';
import { codec } from '../schema.js';
import { Engine, type Session } from './engine.js';
import type { EngineOptions } from './options.js';

/** A model is under 2 GiB, so constants beyond these come with each run, as other inputs do. */
const MAX_CONSTANT_BYTES = 2 ** 30;
/** A graph with fewer elements than this in all its nodes ends before threads would have woken. */
const MIN_THREADED_ELEMENTS = 2 ** 15;

export default async function openDevice(options: EngineOptions): Promise<PhysicalDevice<NumericData>> {
  codec.load('onnxruntimeDevice');
  const engine = await Engine.open(options);
  return defineDevice<NumericData>({
    name: 'ORT:0',
    // onnxruntime-node passes no bfloat16.
    dtypes: ['float32', 'float64', 'int32', 'int64', 'uint8', 'bool', 'float16', 'int8'],
    properties: engine.properties,
    copyIn: ({ data }) => data as NumericData,
    copyOut: (payload) => payload,
    async compile(graph, host) {
      const records: Records = (op) => host.record(op.replace(STANDARD_PREFIX, ''));
      const unknown = graph.nodes.find((node) => !canTranslate(node, records));
      if (unknown) return `it does not take ${unknown.name}`;
      const inputNames = graph.inputs.map((_, i) => `input_${i}`);
      const outputNames = graph.outputs.map((_, i) => `output_${i}`);
      const constants = initialisersOf(graph);
      let session: Session;
      try {
        const model = translate({ graph, constants, inputNames, outputNames }, records);
        session = await engine.load(model, { isLarge: isLarge(graph), isWhole: graph.nodes.length > 1 });
      } catch (error) {
        return `ONNX Runtime did not load it: ${statusOf(error).message}`;
      }
      const fed = graph.inputs.flatMap(({ id, dtype, shape }, i) => (constants.has(id) ? [] : { i, dtype, shape }));
      return {
        async run({ inputs }) {
          const feeds = fed.map(({ i, dtype, shape }): [string, HostTensor] => [
            inputNames[i],
            { dtype, shape, data: inputs[i].payload },
          ]);
          const results = await session.run(feeds);
          return outputNames.map((name) => results[name]);
        },
        dispose: () => session.dispose(),
      };
    },
    memory: () => ({ sessions: engine.openSessions }),
  });
}

function initialisersOf({ inputs }: CompilerGraph): Map<number, HostTensor> {
  const constants = new Map<number, HostTensor>();
  let room = MAX_CONSTANT_BYTES;
  for (const { id, dtype, shape, constant } of inputs) {
    const tensor = constant && { dtype, shape, data: constant };
    if (!tensor || bytesOf(tensor) > room) continue;
    constants.set(id, tensor);
    room -= bytesOf(tensor);
  }
  return constants;
}

function isLarge({ nodes }: CompilerGraph): boolean {
  const values = nodes.flatMap(({ inputs, outputs }) => [...inputs, ...outputs]);
  return values.reduce((total, { shape }) => total + sizeOf(shape), 0) >= MIN_THREADED_ELEMENTS;
}
