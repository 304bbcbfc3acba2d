// Several runs on the same charts.

import { h } from "../dom.js";
import { hasAnyWord } from "../search.js";
import { chart, controls } from "./chart.js";
import { Lines } from "./lines.js";
import { ofLearning, unitOf } from "./metrics.js";
import { THROUGHPUT_FOOTNOTE, empty, heading, legend, trainingFootnote } from "./parts.js";

/** Each entry has a `name`, a `colour` and a `feed`. */
export function overlays(entries, route) {
  const read = entries.filter(({ feed }) => feed.run);
  const names = ofLearning(
    read.flatMap(({ feed: { series } }) =>
      [series.eval, series.step].flatMap(({ values }) => Object.keys(values)),
    ),
  );
  if (!names.length) return null;

  const inEnvSteps = read.every(({ feed }) => feed.plan.pace);
  const runs = read.map((entry) => ({ ...entry, lines: new Lines(entry.feed, route, inEnvSteps) }));
  const marks = runs.flatMap(({ name, lines }) =>
    lines.marks(["settings"]).map((mark) => ({ ...mark, title: `${name}: ${mark.title}` })),
  );
  const overlay = (title, pointsOf, options) =>
    hasAnyWord(title, route.get("metrics")) &&
    chart({
      title,
      marks,
      axis: runs[0].lines.axis,
      lines: runs.map((run) => ({ name: run.name, colour: run.colour, points: pointsOf(run) })),
      hasLegend: false,
      ...options,
    });
  const log = Boolean(route.get("log_scale"));
  const units = new Set(runs.map(({ feed }) => unitOf(feed.plan).name));
  const perStep = ({ plan }) => (units.size === 1 ? unitOf(plan).perStep : 1);
  const charts = [
    ...names.flatMap((name) => [
      overlay(`${name}, in training`, ({ lines }) => lines.of("step", name), { log }),
      overlay(`${name}, at evaluation`, ({ lines }) => lines.of("eval", name), { log }),
    ]),
    overlay(
      `Throughput, in ${units.size === 1 ? [...units] : "steps"}/s`,
      ({ lines, feed }) => lines.rate(perStep(feed)),
      { domain: [0], footnote: THROUGHPUT_FOOTNOTE },
    ),
  ].filter(Boolean);
  return [
    heading("Curves", controls(route, inEnvSteps)),
    legend(runs.map(({ name, colour }) => ({ name, colour }))),
    charts.length ? [h("div.grid", charts), trainingFootnote()] : empty("No chart matches"),
  ];
}
