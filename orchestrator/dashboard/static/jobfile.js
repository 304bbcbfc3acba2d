// A run's job.yaml, which `orch resume --set` rewrites.

import { get } from "./api.js";

const MAX_AGE = 10_000; // milliseconds

export class JobFile {
  text = null;
  settings = null; // by dotted key
  #feed;
  #eventCount;
  #readAt;

  constructor(feed) {
    this.#feed = feed;
  }

  /** Read it again if the run has new events, or if it was read a while ago. */
  async poll(signal) {
    const eventCount = this.#feed.events.filter(({ event }) => event !== "print").length;
    if (eventCount === this.#eventCount && Date.now() - this.#readAt < MAX_AGE) return;
    const { text, settings } = await get("job", { run: this.#feed.name }, signal);
    this.text = text;
    this.settings = settings;
    this.#eventCount = eventCount;
    this.#readAt = Date.now();
  }
}
