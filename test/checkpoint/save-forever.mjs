// Saves generation after generation to one path, and tells its parent of each before it starts.
import { createContext } from 'tensoryard';
import { fill } from 'tensoryard/ops';
import { saveTensors } from 'tensoryard/plugins/checkpoint';

const ctx = await createContext({ threads: 1 });
for (let generation = 0; process.connected; generation++) {
  await ctx.tidy(async () => {
    const tensor = fill(ctx, [2 ** 18], generation);
    await tensor.ready();
    process.send(generation);
    await saveTensors(ctx, process.argv[2], Object.fromEntries([...'abcdefgh'].map((name) => [name, tensor])));
  });
}
