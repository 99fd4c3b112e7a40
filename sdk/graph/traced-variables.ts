// Variables while a function is traced. Each is read once and written once, and in between its value is a stand-in.
import { sameShape, type Shape } from '../base/shape.js';
import type { GraphInput } from '../contract/graph.js';
import { TensorHandle } from '../core/handle.js';
import { setValue, type Cell } from '../core/storage.js';
import { isRagged } from '../dispatch/check.js';
import type { GraphBuilder } from './builder.js';

interface Shadow {
  readonly handle: GraphInput;
  readonly real: TensorHandle['storage'];
  readonly cell: Cell;
  readonly read: Cell['value'];
}

export class TracedVariables {
  readonly #shadows = new Map<Cell, Shadow>();

  /** @param shapes What each variable will hold by now, if the graph has written it; null for nothing. */
  constructor(
    readonly builder: GraphBuilder,
    readonly shapes = new Map<Cell, Shape | null>(),
  ) {}

  forRehearsal(): TracedVariables {
    return new TracedVariables(this.builder, this.shapes);
  }

  /** The cell that variable ops use in place of the real one. */
  cellOf(handle: TensorHandle): Cell {
    const { builder, shapes } = this;
    const { storage } = handle;
    const real = storage.cell!;
    builder.variables.add(real);
    const known = this.#shadows.get(real);
    if (known) return known.cell;
    const { dtype } = real;
    // A custom device may assign to it unseen. If none does, the read fails when the graph runs.
    const shape = shapes.has(real) ? shapes.get(real) : (real.value?.shape ?? (isRagged(handle) ? null : handle.shape));
    const input = builder.use(handle);
    let read: Cell['value'];
    if (shape) {
      using like = builder.standIn({ dtype, shape }, storage.device.homeFor(dtype));
      const node = {
        kind: 'variable',
        name: 'ReadVariableOp',
        attrs: { dtype },
        device: storage.device,
        inputs: [input],
        hasEffects: false,
      } as const;
      read = { storage: builder.add(node, [like])[0].storage, shape };
    }
    const cell = { ...real, watchers: undefined, value: read };
    this.#shadows.set(real, { handle: input, real: storage, cell, read });
    return cell;
  }

  /** Writes what has changed, and forgets what was read: a custom device is about to use the variables, or the function is over. */
  flush(): void {
    const { builder } = this;
    for (const { handle, real, cell, read } of this.#shadows.values()) {
      const { dtype, value } = cell;
      if (value?.storage !== read?.storage || (value && !sameShape(value.shape, read!.shape))) {
        const node = { kind: 'variable', device: real.device, hasEffects: true } as const;
        if (!value) builder.add({ ...node, name: 'DestroyResourceOp', attrs: {}, inputs: [handle] }, []);
        else
          builder.add(
            {
              ...node,
              name: 'AssignVariableOp',
              attrs: { dtype },
              inputs: [handle, builder.use(new TensorHandle(dtype, value.shape, value.storage))],
            },
            [],
          );
        this.shapes.set(real.cell!, value?.shape ?? null);
      }
      setValue(cell, undefined);
    }
    this.#shadows.clear();
  }
}
