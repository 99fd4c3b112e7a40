// The temporaries of one op on a parallel device, and its components as a flat list of leaves, however they nest.
import type { Attrs, Collective, DeviceHost, Operand, Tensor } from '../../sdk/index.js';

/** A parallel device's payload. */
export interface Parts {
  readonly parts: readonly Tensor[];
}

/** The leaves, or replicas: the components in order, with each that is a group replaced by its own leaves. */
export function leavesOf(host: DeviceHost, components = host.components): string[] {
  return components.flatMap((device) => {
    const below = host.componentsOf(device);
    return below.length === 0 ? [device] : leavesOf(host, below);
  });
}

/** Lives for one op. Every tensor that it makes is freed with it. */
export class Workspace implements Disposable {
  readonly leaves: readonly string[];
  #made: Tensor[] = [];

  /** @param components Those that it works on. */
  constructor(
    readonly host: DeviceHost,
    readonly components = host.components,
  ) {
    this.leaves = leavesOf(host, components);
  }

  /** A workspace for the components at these positions. What that makes is freed with this one. */
  among(positions: readonly number[]): Workspace {
    const group = new Workspace(
      this.host,
      positions.map((k) => this.components[k]),
    );
    group.#made = this.#made;
    return group;
  }

  run(op: string, inputs: readonly Operand[], attrs: Attrs | undefined, device: string): Tensor[] {
    const outputs = this.host.execute(op, inputs, attrs, device);
    for (const output of outputs) this.#made.push(output);
    return outputs;
  }

  /** `tensor` on `device`, or on each component of that. */
  move(tensor: Tensor, device: string): Tensor {
    const moved = this.host.copy(tensor, device, { literal: true });
    this.#made.push(moved);
    return moved;
  }

  /** One result per piece, if their devices implement this collective themselves. */
  nativeCollective(pieces: readonly Tensor[], collective: Collective): Tensor[] | undefined {
    const results = pieces.length > 1 ? this.host.collective(pieces, collective) : undefined;
    if (results) this.#made.push(...results);
    return results;
  }

  /** One tensor per leaf. */
  flatten({ parts }: Parts): Tensor[] {
    const unpack = (part: Tensor, device: string): Tensor[] => {
      const components = this.host.componentsOf(device);
      if (components.length === 0) return [part];
      return this.run('UnpackParts', [part], { num: components.length }, device).flatMap((inner, k) =>
        unpack(inner, components[k]),
      );
    };
    return parts.flatMap((part, k) => unpack(part, this.components[k]));
  }

  /** A payload from one tensor per leaf, each moved to its leaf. The workspace owns it until `handOver`. */
  assemble(tensors: readonly Tensor[]): Parts {
    let next = 0;
    const build = (device: string): Tensor => {
      const components = this.host.componentsOf(device);
      return components.length === 0
        ? this.move(tensors[next++], device)
        : this.run('PackParts', components.map(build), undefined, device)[0];
    };
    return { parts: this.components.map(build) };
  }

  /** A payload with `tensor` on every leaf. */
  spread(tensor: Tensor): Parts {
    return this.assemble(this.leaves.map(() => tensor));
  }

  /** New handles, which outlive the workspace. */
  handOver({ parts }: Parts): Parts {
    return { parts: parts.map((part) => this.host.retain(part)) };
  }

  [Symbol.dispose](): void {
    for (const tensor of this.#made.splice(0).reverse()) tensor.dispose();
  }
}
