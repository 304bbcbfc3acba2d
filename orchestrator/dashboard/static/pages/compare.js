// Several runs on the same charts, with the settings in which they differ.

import { Refusal, get } from "../api.js";
import { h } from "../dom.js";
import { Feed } from "../feed.js";
import * as format from "../format.js";
import { toRun } from "../route.js";
import { Lines, chart, controls } from "../views/lines.js";
import { headline, ofLearning, unitOf } from "../views/metrics.js";
import { badge, colourOf, heading, reasonFor, swatch, table } from "../views/parts.js";

export class ComparePage {
  crumbs = [{ text: "Comparison" }];
  #entries;

  constructor(route) {
    this.#entries = route.runs.map((name, i) => ({
      name,
      feed: new Feed(name),
      colour: colourOf(i),
    }));
  }

  get isLive() {
    return this.#entries.some(({ feed }) => feed.isLive);
  }

  /** A run that can't be read says so in its row, and the others go on. */
  async poll(route, signal) {
    const one = async (entry) => {
      try {
        await entry.feed.poll(route.get("steps"), signal);
        if (!entry.feed.events.length) return; // it may be out of reach, and would hold up the rest
        entry.settings ??= (await get("job", { run: entry.name }, signal)).settings;
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
      }
    };
    await Promise.all(this.#entries.map(one));
  }

  view(route) {
    const read = this.#entries.filter(({ feed }) => feed.run);
    const inEnvSteps = read.every(({ feed }) => feed.plan.pace);
    const charts = read.length ? overlays(read, route, inEnvSteps) : [];
    return [
      h("div.title", h("h1", "Comparison")),
      standings(this.#entries),
      (charts.length > 0 || route.get("steps")) && [
        heading("Curves", controls(route, inEnvSteps)),
        h("div.grid", charts),
      ],
      differences(this.#entries.filter(({ settings }) => settings)),
    ];
  }
}

function standings(entries) {
  const scores = ({ feed }) => new Map(headline(feed.run?.metrics));
  const metrics = ofLearning(entries.flatMap((entry) => [...scores(entry).keys()])).slice(0, 4);
  const title = ({ name, colour, feed: { run, problem } }) => [
    h("a.name", { href: toRun(name) }, swatch(colour), name),
    reasonFor(problem ?? run?.reason),
  ];
  const state = ({ feed }) => badge(feed.problem ? "unreachable" : (feed.run?.state ?? "loading"));
  const score = (name) => ({
    title: name,
    look: "number strong",
    cell: (entry) => format.number(scores(entry).get(name)),
  });
  const columns = [
    { title: "Run", cell: title },
    { title: "State", cell: state },
    { title: "Step", look: "number", cell: ({ feed }) => format.count(feed.run?.step) },
    { title: "Time", look: "number", cell: ({ feed }) => format.duration(feed.run?.ran) },
    ...metrics.map(score),
  ];
  return table(columns, entries);
}

function differences(entries) {
  const keys = [...new Set(entries.flatMap(({ settings }) => Object.keys(settings)))];
  const differs = (key) =>
    new Set(entries.map(({ settings }) => JSON.stringify(settings[key]))).size > 1;
  const column = ({ name, colour, settings }) => ({
    title: h("span.name", swatch(colour), name),
    cell: (key) => format.setting(settings[key]),
  });
  const columns = [{ title: "Setting", look: "quiet", cell: (key) => key }, ...entries.map(column)];
  return (
    keys.some(differs) && [heading("Settings that differ"), table(columns, keys.filter(differs))]
  );
}

function overlays(read, route, inEnvSteps) {
  const runs = read.map((entry) => ({ ...entry, lines: new Lines(entry.feed, route, inEnvSteps) }));
  const overlay = (title, pointsOf, options) =>
    chart({
      title,
      axis: runs[0].lines.axis,
      lines: runs.map((run) => ({ name: run.name, colour: run.colour, points: pointsOf(run) })),
      hasLegend: false,
      ...options,
    });
  const names = ofLearning(
    runs.flatMap(({ feed: { series } }) =>
      [series.eval, series.step].flatMap(({ values }) => Object.keys(values)),
    ),
  );
  const log = Boolean(route.get("log_scale"));
  const units = new Set(runs.map(({ feed }) => unitOf(feed.plan).name));
  const perStep = ({ plan }) => (units.size === 1 ? unitOf(plan).perStep : 1);
  return [
    ...names.flatMap((name) => [
      overlay(`${name}, in training`, ({ lines }) => lines.of("step", name), { log }),
      overlay(`${name}, at evaluation`, ({ lines }) => lines.of("eval", name), { log }),
    ]),
    overlay(
      `Throughput, in ${units.size === 1 ? [...units] : "steps"}/s`,
      ({ lines, feed }) => lines.rate(perStep(feed)),
      { domain: [0] },
    ),
  ].filter(Boolean);
}
