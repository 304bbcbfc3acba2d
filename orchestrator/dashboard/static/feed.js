// What the browser knows of one run. Each poll brings only what came after the last.

import { Refusal, get } from "./api.js";
import { asOnATerminal } from "./terminal.js";

const MOST_POINTS = 1500; // past this, have the server thin the curves anew
export const MOST_PRINTS = 100; // counted apart, so that they never crowd out a fault
const ENDED = ["succeeded", "failed", "paused", "cancelled"];

export const hasEnded = (state) => ENDED.includes(state);

export class Feed {
  run = null; // where it stands
  events = []; // all but those in `series`
  series = {}; // by kind of event, as `Series.downsampled` gives them
  problem = null; // why the last poll brought nothing
  #cursor = null;
  #zoom = null; // that of the points in `series`, as JSON

  constructor(name) {
    this.name = name;
  }

  get isLive() {
    return !hasEnded(this.run?.state);
  }

  get plan() {
    return this.events.findLast(({ event }) => event === "plan") ?? {};
  }

  eventsOf(kind) {
    return this.events.filter(({ event }) => event === kind);
  }

  async poll(route, signal) {
    try {
      await this.#fetch(route, signal);
      // A zoom in environment steps needs the plan, which the first answer has only now brought.
      if (!this.hasZoomOf(route)) await this.#fetch(route, signal);
      this.problem = null;
    } catch (error) {
      if (error instanceof Refusal && !signal.aborted) this.problem = error.message;
      throw error;
    }
  }

  hasZoomOf(route) {
    return JSON.stringify(this.#zoomOf(route)) === this.#zoom;
  }

  async #fetch(route, signal) {
    const zoom = this.#zoomOf(route);
    const isCrowded = Object.values(this.series).some(({ step }) => step.length > MOST_POINTS);
    const cursor = isCrowded || !this.hasZoomOf(route) ? null : this.#cursor;
    this.#take(await get("run", { run: this.name, cursor, ...zoom }, signal));
    this.#zoom = JSON.stringify(zoom);
  }

  #zoomOf(route) {
    const { pace } = this.plan;
    const toStep = (envStep) =>
      Math.round((Math.max(0, envStep - pace.lead) / pace.units) * pace.steps);
    const steps = route.range("steps") ?? (pace && route.range("env_steps")?.map(toStep));
    return { steps: steps?.join("-"), seconds: route.range("seconds")?.join("-") };
  }

  #take({ run, cursor, whole, events, series }) {
    this.run = withPlainText(run);
    this.#cursor = cursor;
    this.events = withoutOldPrints((whole ? [] : this.events).concat(events.map(withPlainText)));
    for (const [kind, more] of Object.entries(series)) {
      this.series[kind] = whole ? more : joined(this.series[kind], more);
    }
  }
}

function withoutOldPrints(events) {
  const old = new Set(events.filter(({ event }) => event === "print").slice(0, -MOST_PRINTS));
  return events.filter((event) => !old.has(event));
}

function withPlainText(record) {
  const plain = { ...record };
  for (const field of ["reason", "text"]) {
    if (typeof record[field] === "string") plain[field] = asOnATerminal(record[field]);
  }
  return plain;
}

function joined(old, { values, ...positions }) {
  const unknown = old.step.map(() => null); // for a metric that has only now appeared
  const join = (before, more) =>
    mapValues(more, (list, key) => [...(before[key] ?? unknown), ...list]);
  return {
    ...join(old, positions),
    values: mapValues(values, (parts, name) => join(old.values[name] ?? {}, parts)),
  };
}

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));
