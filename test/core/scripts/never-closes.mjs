import { createContext } from 'tensoryard';
import { matMul, mean, ones } from 'tensoryard/ops';

const ctx = await createContext();
const x = ones(ctx, [512, 512]);
console.log(await mean(matMul(x, x)).array());
