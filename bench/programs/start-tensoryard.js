// The shortest useful program.
import { createContext } from 'tensoryard';
import { add } from 'tensoryard/ops';

const ctx = await createContext();
console.log(String(await add(ctx.tensor([1, 2]), ctx.tensor([3, 4])).data()));
