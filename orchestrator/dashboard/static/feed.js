// What the browser knows of one run. Each poll brings only what came after the last.

import { Refusal, get } from "./api.js";

const MOST_POINTS = 1500; // past this, have the server thin the curves anew
const ENDED = ["succeeded", "failed", "paused", "cancelled"];

export const hasEnded = (state) => ENDED.includes(state);

export class Feed {
  run = null; // where it stands
  events = []; // all but those in `series`
  series = {}; // by kind of event: {step, time, values: {NAME: {mean, low, high}}}
  problem = null; // why the last poll brought nothing
  #cursor = null;
  #steps = null;

  constructor(name) {
    this.name = name;
  }

  get isLive() {
    return !hasEnded(this.run?.state);
  }

  get plan() {
    return this.events.findLast(({ event }) => event === "plan") ?? {};
  }

  /** `steps` is "FIRST-LAST", for the curves of only those. */
  async poll(steps, signal) {
    const isCrowded = Object.values(this.series).some(({ step }) => step.length > MOST_POINTS);
    const cursor = isCrowded || steps !== this.#steps ? null : this.#cursor;
    try {
      this.#take(await get("run", { run: this.name, cursor, steps }, signal));
      this.#steps = steps;
      this.problem = null;
    } catch (error) {
      if (error instanceof Refusal && !signal.aborted) this.problem = error.message;
      throw error;
    }
  }

  #take({ run, cursor, whole, events, series }) {
    this.run = run;
    this.#cursor = cursor;
    this.events = whole ? events : this.events.concat(events);
    for (const [kind, more] of Object.entries(series)) {
      this.series[kind] = whole ? more : joined(this.series[kind], more);
    }
  }
}

function joined(old, more) {
  const unknown = old.step.map(() => null); // for a metric that has only now appeared
  const values = Object.entries(more.values).map(([name, columns]) => {
    const join = (part) => (old.values[name]?.[part] ?? unknown).concat(columns[part]);
    return [name, { mean: join("mean"), low: join("low"), high: join("high") }];
  });
  return {
    step: old.step.concat(more.step),
    time: old.time.concat(more.time),
    values: Object.fromEntries(values),
  };
}
