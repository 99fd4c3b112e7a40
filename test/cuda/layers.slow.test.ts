// Attention and the normalisations on a CUDA device.
import { describe } from 'vitest';
import { testLayers } from '../gpu/layer-tests.js';
import { sharedGpu } from './devices.js';
import { HAS_CUDA, testWithNvrtc } from './support.js';

describe.runIf(HAS_CUDA)('on a CUDA device', () => testLayers(sharedGpu(), { isWhole: true, has64Bits: true }));

testWithNvrtc();
