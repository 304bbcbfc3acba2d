// The columns that tables of runs share. A row is a run's summary.

import { swatch } from "../charts/swatch.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { toRun } from "../route.js";
import { hasAnyWord } from "../search.js";
import {
  endOfTrial,
  ofLearning,
  scoreOf,
  scoredNames,
  shownStep,
  splitName,
  stepLabel,
} from "./metrics.js";
import { reasonFor, status } from "./parts.js";

const KINDS = { best: "best eval", eval: "last eval", train: "last train" };

/** A row may add a `colour`, and a `label` to show in place of its name. */
export const nameColumn = (title) => ({
  title,
  look: "subject",
  key: "name",
  value: ({ name }) => name,
  cell: ({ name, label, colour, sweep, is_script, reason }) => [
    h("a.name", { href: toRun(name) }, colour && swatch(colour), label ?? name),
    sweep && h("span.tag", "sweep"),
    is_script && h("span.tag", "script"),
    reasonFor(reason),
  ],
});

export const stateColumn = {
  title: "State",
  key: "state",
  value: ({ state }) => state,
  cell: status,
};

const stepColumn = {
  title: "Step",
  look: "number",
  key: "step",
  order: "desc",
  value: ({ step, rl_pace }) => shownStep(step, rl_pace),
  cell: ({ step, rl_pace }) => [
    format.count(shownStep(step, rl_pace)),
    rl_pace && [" ", h("small", "env steps")],
  ],
};

export const timeColumn = {
  title: "Training time",
  look: "number",
  key: "time",
  value: ({ ran }) => ran,
  cell: ({ ran }) => format.duration(ran),
};

/** For each metric that matches the filter: its best and last evaluation, and its training value.
 * The metrics that the most runs were evaluated on come first.
 * The column that sorts the table stays, whatever the filter. */
export function scoreColumns(runs, route) {
  const kinds = Object.keys(KINDS);
  const names = {
    best: runs.flatMap((run) => scoredNames(run, "best")),
    eval: runs.flatMap((run) => scoredNames(run, "eval")),
    train: runs.flatMap((run) => trainingNames(run, route)),
  };
  const columnsOf = (name) =>
    kinds.filter((kind) => names[kind].includes(name)).map((kind) => scoreColumn(runs, name, kind));
  const isWanted = ({ key, title, subtitle }) =>
    key === route.get("sort") || hasAnyWord(`${title} ${subtitle}`, route.get("metrics"));
  const evaluatedRuns = (name) => runs.filter((run) => scoreOf(run, "eval", name)).length;
  return ofLearning(Object.values(names).flat())
    .sort((a, b) => evaluatedRuns(b) - evaluatedRuns(a))
    .flatMap(columnsOf)
    .filter(isWanted);
}

/** Once a run has evaluations, a metric that only training has is shown if a filter asks for it. */
function trainingNames(run, route) {
  const evaluated = scoredNames(run, "eval").map((name) => splitName(name).metric);
  const showsAll = !evaluated.length || route.get("metrics");
  return scoredNames(run, "train").filter((name) => showsAll || evaluated.includes(name));
}

function scoreColumn(runs, name, kind) {
  const value = (run) => scoreOf(run, kind, name)?.value;
  const values = runs.map(value).filter(Number.isFinite);
  const mode = runs.map((run) => scoreOf(run, "best", name)?.mode).find(Boolean);
  const hasLeader = kind === "best" && mode && values.length > 1;
  const leader = hasLeader && (mode === "max" ? Math.max(...values) : Math.min(...values));
  const print = format.distinctly(values);
  const cell = (run) => {
    const score = scoreOf(run, kind, name);
    if (!score) return h("span.quiet", format.NONE);
    const where = "trial" in score ? endOfTrial(score) : stepLabel(score.step, run.rl_pace);
    const look = score.value === null ? "alarm" : score.value === leader && "leader";
    return [h("span", { class: look }, print(score.value)), " ", h("small", where)];
  };
  return {
    title: name,
    subtitle: KINDS[kind],
    look: kind === "best" ? "number strong" : "number",
    key: `${kind}:${name}`,
    order: mode === "max" ? "desc" : "asc",
    value,
    cell,
  };
}

/** The columns of a table whose runs are drawn on the same charts. `title` heads their names. */
export function comparisonColumns(title, runs, route) {
  return [nameColumn(title), stateColumn, ...scoreColumns(runs, route), stepColumn, timeColumn];
}
