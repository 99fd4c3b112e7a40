// Calls cblas_sgemm directly, on the library's own threads. protocol.js states what it is told.
import koffi from 'koffi';
import { serve } from '../protocol.js';

const [ROW_MAJOR, AS_STORED] = [101, 111];
const [path, threads] = process.argv.slice(2);
process.env.OPENBLAS_NUM_THREADS = threads;
const sgemm = koffi
  .load(path)
  .func('void cblas_sgemm(int, int, int, int, int, int, float, void *, int, void *, int, float, void *, int)');

await serve(({ inputs: [a, b] }) => {
  const [[rows, depth], [, columns]] = [a.shape, b.shape];
  const c = new Float32Array(rows * columns);
  function repeat(times) {
    for (let i = 0; i < times; i++)
      sgemm(
        ROW_MAJOR,
        AS_STORED,
        AS_STORED,
        rows,
        columns,
        depth,
        1,
        a.values,
        depth,
        b.values,
        columns,
        0,
        c,
        columns,
      );
    return c;
  }
  return { repeat, read: () => repeat(1) };
});
