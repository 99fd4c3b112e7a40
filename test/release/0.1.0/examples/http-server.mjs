// An HTTP server that sends each request to the least busy of several devices. Usage: node http-server.mjs [port]
import { once } from 'node:events';
import { createServer } from 'node:http';
import { createContext, shortName } from 'tensoryard';
import { add, matMul, randomNormal, softmax } from 'tensoryard/ops';
import { isMain } from './is-main.mjs';

const [FEATURES, CLASSES] = [4, 3];
const MAX_BODY_BYTES = 1 << 20;
const HTTP_STATUS = { INVALID_ARGUMENT: 400, RESOURCE_EXHAUSTED: 503, UNAVAILABLE: 503, DEADLINE_EXCEEDED: 504 };

const refusal = (status, message) => Object.assign(new Error(message), { status });

async function readRows(request) {
  if (request.method !== 'POST' || request.url !== '/predict') throw refusal(404, 'POST to /predict.');
  const chunks = [];
  let bytes = 0;
  for await (const chunk of request) if ((bytes += chunk.length) <= MAX_BODY_BYTES) chunks.push(chunk);
  if (bytes > MAX_BODY_BYTES) throw refusal(413, `Send at most ${MAX_BODY_BYTES} bytes.`);
  try {
    return JSON.parse(Buffer.concat(chunks).toString()).rows;
  } catch {
    throw refusal(400, `Send JSON such as {"rows": [[1, 2, 3, 4]]}.`);
  }
}

/** Serves `POST /predict` on the loopback interface. Resolves to the listening server. */
export async function serve(ctx, devices, port = 0) {
  // Each device keeps its own copy of the model, so that a request copies only its rows.
  const replicas = devices.map((device) =>
    ctx.device(device, () => ({
      weights: randomNormal(ctx, [FEATURES, CLASSES], { seed: 1 }),
      bias: randomNormal(ctx, [CLASSES], { seed: 2 }),
      busy: 0,
      served: 0,
    })),
  );

  async function predict(rows) {
    const ready = new Set(ctx.listDevices().flatMap(({ name, state }) => (state === 'ready' ? [name] : [])));
    const [replica] = replicas
      .filter(({ weights }) => ready.has(weights.device))
      .sort((a, b) => a.busy - b.busy || a.served - b.served);
    if (!replica) throw refusal(503, 'Every device is lost.');
    const { weights, bias } = replica;
    replica.busy++;
    replica.served++;
    try {
      const signal = AbortSignal.timeout(10_000);
      // When the queues are full, this waits here rather than blocking the event loop in an op.
      await ctx.room({ signal });
      // Both scopes follow the awaits, so concurrent requests each have their own device and free their own tensors.
      const probabilities = await ctx.device(weights.device, () =>
        ctx.tidy(() => softmax(add(matMul(ctx.tensor(rows), weights), bias)).array({ signal })),
      );
      return { device: shortName(weights.device), probabilities };
    } finally {
      replica.busy--;
    }
  }

  const server = createServer(async (request, response) => {
    const [status, body] = await readRows(request)
      .then(predict)
      .then(
        (result) => [200, result],
        (error) => [error.status ?? HTTP_STATUS[error.code] ?? 500, { error: error.message }],
      );
    response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
  });
  server.on('close', () => replicas.forEach(({ weights, bias }) => [weights, bias].forEach((t) => t.dispose())));
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return server;
}

if (isMain(import.meta)) {
  const ctx = await createContext({ cpus: 2 });
  const server = await serve(ctx, ['CPU:0', 'CPU:1'], Number(process.argv[2] ?? 8080));
  console.log(`Try: curl http://127.0.0.1:${server.address().port}/predict -d '{"rows": [[1, 2, 3, 4]]}'`);
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => server.close(() => ctx.close()));
}
