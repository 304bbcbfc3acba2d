// Several runs on the same charts, under the settings in which they differ.

import { Refusal, get } from "../api.js";
import { h } from "../dom.js";
import { Feed } from "../feed.js";
import * as format from "../format.js";
import { toRun } from "../route.js";
import { Lines, chart, controls } from "../views/lines.js";
import { headline, ofLearning, unitOf } from "../views/metrics.js";
import { badge, colourOf, heading, swatch, table } from "../views/parts.js";

export class ComparePage {
  crumbs = [{ text: "Comparison" }];
  #entries;

  constructor(route) {
    this.#entries = route.runs.map((name, i) => ({ name, feed: new Feed(name), colour: colourOf(i) }));
  }

  get isLive() {
    return this.#entries.some(({ feed }) => feed.isLive);
  }

  /** A run that can't be read says so in its row, and the others go on. */
  async poll(route, signal) {
    const one = async (entry) => {
      try {
        await entry.feed.poll(route.get("steps"), signal);
        entry.settings ??= (await get("job", { run: entry.name }, signal)).settings;
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
      }
    };
    await Promise.all(this.#entries.map(one));
  }

  view(route) {
    const charts = this.#charts(route);
    return [
      h("div.title", h("h1", "Comparison"), h("p.about", `${format.plural(this.#entries.length, "run")}, and the settings in which they differ`)),
      this.#table(),
      (charts.length > 0 || route.get("steps")) && [heading("Curves", controls(route)), h("div.grid", charts)],
    ];
  }

  #table() {
    const known = this.#entries.map(({ settings }) => settings).filter(Boolean);
    const keys = [...new Set(known.flatMap(Object.keys))];
    const differing = keys.filter((key) => new Set(known.map((each) => JSON.stringify(each[key]))).size > 1);
    const scores = ({ feed }) => new Map(headline(feed.run?.metrics));
    const metrics = ofLearning(this.#entries.flatMap((entry) => [...scores(entry).keys()])).slice(0, 3);
    const state = ({ feed: { run, problem } }) => {
      const reason = problem ?? run?.reason;
      return [badge(problem ? "unreachable" : (run?.state ?? "loading")), reason && h("div.reason", format.lastLine(reason))];
    };
    const columns = [
      { title: "Run", cell: ({ name, colour }) => h("a.name", { href: toRun(name) }, swatch(colour), name) },
      { title: "State", cell: state },
      { title: "Step", look: "number", cell: ({ feed }) => format.count(feed.run?.step) },
      ...metrics.map((name) => ({ title: name, look: "number strong", cell: (entry) => format.number(scores(entry).get(name)) })),
      ...differing.map((key) => ({ title: key, look: "number", cell: ({ settings }) => format.setting(settings?.[key]) })),
    ];
    return table(columns, this.#entries);
  }

  #charts(route) {
    const read = this.#entries.filter(({ feed }) => feed.run);
    if (!read.length) return [];
    const inEnvSteps = read.every(({ feed }) => feed.plan.pace);
    const runs = read.map((entry) => ({ ...entry, lines: new Lines(entry.feed, route, inEnvSteps) }));
    const overlay = (title, pointsOf, options) =>
      chart({
        title,
        axis: runs[0].lines.axis,
        lines: runs.map((run) => ({ name: run.name, colour: run.colour, points: pointsOf(run) })),
        hasLegend: false,
        ...options,
      });
    const names = ofLearning(runs.flatMap(({ feed: { series } }) => [series.eval, series.step].flatMap(({ values }) => Object.keys(values))));
    const log = Boolean(route.get("log_scale"));
    const units = new Set(runs.map(({ feed }) => unitOf(feed.plan).name));
    const perStep = ({ plan }) => (units.size === 1 ? unitOf(plan).perStep : 1);
    return [
      ...names.flatMap((name) => [
        overlay(`${name}, in training`, ({ lines }) => lines.of("step", name), { log }),
        overlay(`${name}, at evaluation`, ({ lines }) => lines.of("eval", name), { log }),
      ]),
      overlay(`Throughput, in ${units.size === 1 ? [...units] : "steps"}/s`, ({ lines, feed }) => lines.rate(perStep(feed)), { domain: [0] }),
    ].filter(Boolean);
  }
}
