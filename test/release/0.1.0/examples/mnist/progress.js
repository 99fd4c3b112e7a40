// Progress as a bar on a terminal, and as plain lines in a pipe.
const BAR = 24;
const LINES = 10;
const REDRAW_MS = 100;

export class Progress {
  #start = performance.now();
  #drawn = 0;
  #samples = 0;
  #shown = 0;

  constructor(steps, stream = process.stdout) {
    this.steps = steps;
    this.stream = stream;
  }

  get seconds() {
    return (performance.now() - this.#start) / 1000;
  }

  get rate() {
    return `${Math.round(this.#samples / this.seconds)} samples/s`;
  }

  /** `step` counts from 1. */
  update(step, samples, loss) {
    const { steps, stream } = this;
    this.#samples += samples;
    const text = `step ${step}/${steps}  loss ${loss.toFixed(4)}  ${this.rate}`;
    if (!stream.isTTY) {
      const line = Math.floor((LINES * step) / steps);
      if (line > this.#shown) stream.write(`${text}\n`);
      this.#shown = line;
    } else if (step === steps || performance.now() - this.#drawn > REDRAW_MS) {
      this.#drawn = performance.now();
      const bar = '#'.repeat(Math.round((BAR * step) / steps)).padEnd(BAR, '-');
      stream.write(`\r${`[${bar}] ${text}`.slice(0, (stream.columns || 80) - 1)}\x1b[K${step === steps ? '\n' : ''}`);
    }
  }
}
