// How the benchmark talks to a side that runs in a process of its own: a line of JSON each way, until its input ends.
//
// An object sets up work: `{ work, inputs, options, calls, stride, device, math, threads }`. An input is
// `{ shape, data, integers }`, and its data is repeated to fill the shape. The side makes `calls` calls, and answers
// with every `stride`th element of the last result, or with null if it has no such device. Data is base64 of float32.
// A number asks for that many calls, and the answer is the milliseconds until all were complete.
// A side that fails says why on standard error, and ends.
import { createInterface } from 'node:readline';

export const encode = (values) => Buffer.from(values.buffer, values.byteOffset, values.byteLength).toString('base64');
export const decode = (data) => new Float32Array(new Uint8Array(Buffer.from(data, 'base64')).buffer);

function expand({ shape, data, integers }) {
  const period = decode(data);
  const values = new (integers ? Int32Array : Float32Array)(shape.reduce((a, b) => a * b, 1));
  for (let at = 0; at < values.length; at += period.length) values.set(period.subarray(0, values.length - at), at);
  return { shape, values };
}

/** @param setUp Takes a request with `values` in its inputs. Gives `{ read(), repeat(times), dispose?() }`. */
export async function serve(setUp) {
  let side;
  for await (const line of createInterface({ input: process.stdin })) {
    const request = JSON.parse(line);
    if (typeof request === 'number') {
      const start = performance.now();
      await side.repeat(request);
      console.log(JSON.stringify(performance.now() - start));
    } else {
      const { inputs, calls, stride } = request;
      side?.dispose?.();
      side = await setUp({ ...request, inputs: inputs.map(expand) });
      if (calls > 1) await side.repeat(calls - 1);
      const result = await side.read();
      const kept = new Float32Array(Math.ceil(result.length / stride)).map((_, i) => result[i * stride]);
      console.log(JSON.stringify(encode(kept)));
    }
  }
  process.exit();
}
