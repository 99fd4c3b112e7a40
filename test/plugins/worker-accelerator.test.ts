import { workerDevice } from 'tensoryard/devices/worker';
import { describe } from 'vitest';
import { carriesTheContract } from './accelerator-contract.js';

describe('an accelerator in a worker', () => carriesTheContract(workerDevice));
