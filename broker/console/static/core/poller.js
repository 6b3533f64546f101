// Repeats a job, one run at a time, while the tab is visible.

const INTERVAL_MS = 2000;
const MAX_INTERVAL_MS = 15_000;
const REST_PER_WORK = 4; // A node that answers slowly is asked less often.

export class Poller {
  isPaused = false;
  #job;
  #timer;
  #runs = 0;

  /** `job(isCurrent)` must drop its result once a newer run has begun. */
  constructor(job) {
    this.#job = job;
  }

  async now() {
    this.stop();
    const run = this.#runs;
    const started = performance.now();
    await this.#job(() => run === this.#runs);
    if (run !== this.#runs) return;
    const restMs = Math.min((performance.now() - started) * REST_PER_WORK, MAX_INTERVAL_MS);
    this.#after(Math.max(INTERVAL_MS, restMs));
  }

  stop() {
    this.#runs += 1;
    clearTimeout(this.#timer);
  }

  #after(ms) {
    const tick = () => (this.isPaused || document.hidden ? this.#after(INTERVAL_MS) : this.now());
    this.#timer = setTimeout(tick, ms);
  }
}
