// One run's charts: how it learns, and how the system under it does.

import { h } from "../dom.js";
import * as format from "../format.js";
import { Lines, chart, controls } from "./lines.js";
import { ofLearning, unitOf } from "./metrics.js";
import { heading } from "./parts.js";

const PARTS = { compute: "c0", data: "c2", exchange: "c4", waiting: "c1" }; // of a step's time

export function curves(feed, route) {
  const inEnvSteps = Boolean(feed.plan.pace);
  const lines = new Lines(feed, route, inEnvSteps);
  const shared = { axis: lines.axis, faults: lines.faults };
  const learning = learningCharts(feed, lines, { ...shared, log: Boolean(route.get("log_scale")) });
  const system = systemCharts(feed, lines, { ...shared, domain: [0] }).filter(Boolean);
  return [
    (learning.length > 0 || route.get("steps")) && [
      heading("Learning", controls(route, inEnvSteps)),
      h("div.grid", learning),
    ],
    system.length > 0 && [heading("System"), h("div.grid", system)],
  ];
}

function learningCharts({ series, plan, run }, lines, shared) {
  const names = [series.eval, series.step].flatMap(({ values }) => Object.keys(values));
  // A line's last point may be a mean of many, so the key takes the run's own latest value.
  const line = (name, colour, points, latest) => ({
    name,
    colour,
    points,
    value: format.number(latest ?? points.at(-1)?.y),
  });
  const one = (metric) => {
    const [train, score] =
      plan.pace && metric.startsWith("return") ? ["exploring", "greedy"] : ["train", "eval"];
    const trained = line(train, "c0", lines.of("step", metric), run.metrics?.train[metric]);
    const scored = line(score, "c1", lines.of("eval", metric), run.metrics?.eval[metric]);
    return chart({ ...shared, title: metric, lines: [trained, { ...scored, dotted: true }] });
  };
  return ofLearning(names).map(one).filter(Boolean);
}

const isEverUsed = ({ points }) => points.some(({ high }) => high > 0);

function systemCharts({ plan, run }, lines, shared) {
  const unit = unitOf(plan);
  const line = (name, colour, metric) => ({ name, colour, points: lines.of("step", metric) });
  const total = Object.values(run.step_time ?? {}).reduce((sum, seconds) => sum + seconds, 0);
  const part = ([name, colour]) => ({
    name,
    colour,
    points: lines.of("timing", name),
    value: format.percent(run.step_time?.[name] / total),
  });
  return [
    {
      title: "Throughput",
      lines: [
        {
          name: `${unit.name}/s`,
          colour: "c2",
          points: lines.rate(unit.perStep),
          value: format.rough(run.pace * unit.perStep),
        },
      ],
    },
    {
      title: "Step time",
      stacked: true,
      format: format.brief,
      lines: Object.entries(PARTS).map(part),
    },
    {
      title: "Staleness, in steps",
      lines: [line("max", "c1", "staleness_max"), line("mean", "c0", "staleness")],
    },
    {
      title: "Too stale, so recomputed",
      lines: [line("batches", "c3", "recomputed")].filter(isEverUsed),
    },
    {
      title: "Replay fill",
      format: format.percent,
      domain: [0, 1],
      lines: [line("full", "c4", "replay_fill")],
    },
    { title: "Policy lag", lines: [line("rounds", "c5", "policy_lag")].filter(isEverUsed) },
  ].map((spec) => chart({ ...shared, ...spec }));
}
