// An answer that may be slow or costly, so no page waits for it and it is asked for less often.

const REST_PER_WORK = 10;
const MAX_REST_MS = 60_000;

export class Background {
  value; // Undefined until the first answer, and after a failure.
  #fetch;
  #onAnswer;
  #restMs;
  #dueAt = 0;
  #runs = 0;

  constructor(fetch, onAnswer, restMs = 0) {
    this.#fetch = fetch;
    this.#onAnswer = onAnswer;
    this.#restMs = restMs;
  }

  /** Asks again, unless the last answer is recent or the next is under way. */
  async refresh() {
    const started = performance.now();
    if (started < this.#dueAt) return;
    this.#dueAt = Infinity;
    const run = ++this.#runs;
    const value = await this.#fetch().catch(() => undefined);
    if (run !== this.#runs) return;
    const ended = performance.now();
    const restMs = Math.min((ended - started) * REST_PER_WORK, MAX_REST_MS);
    this.#dueAt = ended + Math.max(this.#restMs, restMs);
    this.value = value;
    this.#onAnswer();
  }

  /** Something has changed, so the next refresh must ask. */
  expire() {
    this.#dueAt = 0;
  }
}
