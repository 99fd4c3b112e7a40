// Finds out whether neighbouring threads can exchange values directly.
import { catchErrors, Usage } from './dawn.js';

/** No lane group exchanges values over a longer distance. */
const MAX_SIZE = 32;

const probeOf = (groupSize: number, size: number): string => `enable subgroups;
@group(0) @binding(0) var<storage, read_write> agreed: atomic<u32>;
@compute @workgroup_size(${groupSize})
fn main(@builtin(local_invocation_index) lane: u32) {
  var wrong = 0u;
  for (var apart = 1u; apart < ${size}u; apart *= 2u) { wrong |= subgroupShuffleXor(lane, apart) ^ lane ^ apart; }
  atomicAdd(&agreed, u32(wrong == 0u));
}`;

/**
 * How many neighbouring threads `subgroupShuffleXor` reaches, or 1. WGSL does not promise that a subgroup is made of
 * neighbours, so that is tried, in a workgroup of `groupSize`.
 */
export async function subgroupSizeOf(device: GPUDevice, groupSize: number): Promise<number> {
  const size = Math.min(device.adapterInfo.subgroupMinSize ?? 1, MAX_SIZE);
  if (!device.features.has('subgroups') || size < 2) return 1;
  const caught = catchErrors(device);
  const [counter, reader] = [Usage.STORAGE | Usage.COPY_SRC, Usage.MAP_READ | Usage.COPY_DST].map((usage) =>
    device.createBuffer({ size: 4, usage }),
  );
  const module = device.createShaderModule({ code: probeOf(groupSize, size) });
  const pipeline = device.createComputePipeline({ layout: 'auto', compute: { module } });
  const entries = [{ binding: 0, resource: { buffer: counter } }];
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
  pass.dispatchWorkgroups(1);
  pass.end();
  encoder.copyBufferToBuffer(counter, 0, reader, 0, 4);
  device.queue.submit([encoder.finish()]);
  try {
    if (await caught()) return 1;
    await reader.mapAsync(Usage.MAP_READ);
    return new Uint32Array(reader.getMappedRange())[0] === groupSize ? size : 1;
  } finally {
    for (const buffer of [counter, reader]) buffer.destroy();
  }
}
