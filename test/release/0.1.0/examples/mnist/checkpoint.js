// The file behind --checkpoint: the weights, the optimizer's state and the number of steps taken.
import { StatusError } from 'tensoryard';
import { describeCheckpoint, restore, saveTensors } from 'tensoryard/plugins/checkpoint';

export class Checkpoint {
  constructor(ctx, { checkpoint, model }, layers, optimizer) {
    const weights = Object.entries(layers).flatMap(([layer, variables]) =>
      Object.entries(variables).map(([name, variable]) => [`${layer}/${name}`, variable]),
    );
    this.ctx = ctx;
    this.path = checkpoint;
    this.model = model;
    this.variables = { ...Object.fromEntries(weights), ...optimizer.state };
  }

  async save(step) {
    await saveTensors(this.ctx, this.path, this.variables, {
      metadata: { model: this.model, step: String(step) },
    });
  }

  /** Restores the variables, and gives the number of steps that they have had. */
  async resume() {
    const { ctx, path, model } = this;
    const saved = await describeCheckpoint(ctx, path).catch((error) => {
      if (error.code !== 'NOT_FOUND') throw error;
    });
    if (!saved) {
      // A path that cannot be written shows now, not after the training.
      await this.save(0);
      return 0;
    }
    const { metadata } = saved;
    if (metadata.model !== model || !/^\d+$/.test(metadata.step)) {
      const message = `${path} is not a checkpoint of the ${model}. Give another --model or another file.`;
      throw new StatusError('INVALID_ARGUMENT', message);
    }
    await restore(ctx, path, this.variables);
    console.log(`Resuming from step ${metadata.step} of ${path}.`);
    return Number(metadata.step);
  }
}
