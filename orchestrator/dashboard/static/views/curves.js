// One run's charts: how it learns, and how the system under it does.

import { colourOf } from "../charts/swatch.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { hasAnyWord } from "../search.js";
import { chart, controls } from "./chart.js";
import { Lines } from "./lines.js";
import { atStep, ofLearning, scoreOf, splitName, unitOf } from "./metrics.js";
import { THROUGHPUT_FOOTNOTE, empty, heading, trainingFootnote } from "./parts.js";

const PARTS = { compute: "c0", data: "c2", exchange: "c4", waiting: "c1" }; // of a step's time
const LEARNING_MARKS = ["fault", "audit", "settings"];
const SYSTEM_MARKS = [...LEARNING_MARKS, "leaving", "rebalance"];

export function curves(feed, route) {
  const inEnvSteps = Boolean(feed.plan.pace);
  const lines = new Lines(feed, route, inEnvSteps);
  const { axis } = lines;
  const charts = (specs, shared) =>
    specs
      .filter(({ title, names = [] }) =>
        hasAnyWord([title, ...names].join(" "), route.get("metrics")),
      )
      .map((spec) => chart({ axis, ...shared, ...spec }))
      .filter(Boolean);
  const log = Boolean(route.get("log_scale"));
  const learningSpecs = learningCharts(feed, lines);
  if (!learningSpecs.length) return null;
  const learning = charts(learningSpecs, { log, marks: lines.marks(LEARNING_MARKS) });
  const system = charts(systemCharts(feed, lines), {
    domain: [0],
    marks: lines.marks(SYSTEM_MARKS),
  });
  return [
    heading("Learning", controls(route, inEnvSteps)),
    learning.length > 0 && [h("div.grid", learning), trainingFootnote()],
    system.length > 0 && [heading("System"), h("div.grid", system)],
    learning.length + system.length === 0 && empty("No chart matches"),
  ];
}

/** The key gives the run's last value and its step, whatever the chart has averaged or cut off. */
function lineOf(feed, lines, split, metric) {
  const last = scoreOf(feed.run, split, metric);
  return {
    points: lines.of(split === "train" ? "step" : "eval", metric),
    dotted: split === "eval",
    value: format.score(last?.value),
    detail: last && atStep(last.step, feed.plan),
  };
}

function learningCharts(feed, lines) {
  const trained = Object.keys(feed.series.step.values);
  const evaluated = Object.keys(feed.series.eval.values);
  // The evaluation sets' "clean/loss" and "noisy/loss" go on the chart of the training "loss".
  const titleOf = (name) => {
    const { metric } = splitName(name);
    return trained.includes(name) || evaluated.includes(metric) ? name : metric;
  };
  return ofLearning([...evaluated.map(titleOf), ...trained]).map((title) => {
    const isReturn = feed.plan.pace && title.startsWith("return");
    const [train, score] = isReturn ? ["exploring", "greedy"] : ["train", "eval"];
    const names = evaluated.filter((name) => titleOf(name) === title);
    const scored = names.map((name, i) => ({
      name: name === title ? score : `${score} ${splitName(name).set}`,
      colour: colourOf(i + 1),
      ...lineOf(feed, lines, "eval", name),
    }));
    const training = { name: train, colour: "c0", ...lineOf(feed, lines, "train", title) };
    return { title, names, lines: [training, ...scored] };
  });
}

const isEverUsed = ({ points }) => points.some(({ high }) => high > 0);

function systemCharts(feed, lines) {
  const { plan, run } = feed;
  const unit = unitOf(plan);
  const line = (name, colour, metric) => ({
    name,
    colour,
    ...lineOf(feed, lines, "train", metric),
  });
  const total = Object.values(run.step_time ?? {}).reduce((sum, seconds) => sum + seconds, 0);
  const part = ([name, colour]) => ({
    name,
    colour,
    points: lines.of("timing", name),
    value: format.percent(run.step_time?.[name] / total),
  });
  const fill = format.percent(scoreOf(run, "train", "replay_fill")?.value);
  return [
    {
      title: "Throughput",
      footnote: THROUGHPUT_FOOTNOTE,
      lines: [{ name: `${unit.name}/s`, colour: "c2", points: lines.rate(unit.perStep) }],
    },
    {
      title: "Step time",
      footnote: "Means over the workers and over each stretch. The shares are the whole run's.",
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
      lines: [{ ...line("full", "c4", "replay_fill"), value: fill }],
    },
    { title: "Policy lag", lines: [line("rounds", "c5", "policy_lag")].filter(isEverUsed) },
  ];
}
