// Calls cblas_sgemm directly, on the library's own threads. outside.js states the protocol.
import { createInterface } from 'node:readline';
import koffi from 'koffi';

const [ROW_MAJOR, AS_STORED] = [101, 111];
const [path, threads] = process.argv.slice(2);
process.env.OPENBLAS_NUM_THREADS = threads;
const sgemm = koffi
  .load(path)
  .func('void cblas_sgemm(int, int, int, int, int, int, float, void *, int, void *, int, float, void *, int)');

let multiply;
for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  if (multiply) {
    const start = performance.now();
    for (let i = 0; i < request; i++) multiply();
    console.log(JSON.stringify(performance.now() - start));
  } else {
    const [a, b] = request.map(({ data }) => Buffer.from(data, 'base64'));
    const [[rows, depth], [, columns]] = request.map(({ shape }) => shape);
    const c = Buffer.alloc(rows * columns * 4);
    multiply = () =>
      sgemm(ROW_MAJOR, AS_STORED, AS_STORED, rows, columns, depth, 1, a, depth, b, columns, 0, c, columns);
    multiply();
    console.log(JSON.stringify(c.toString('base64')));
  }
}
