// A sweep's trials, the best first.

import { parallel } from "../charts/parallel.js";
import { colourOf } from "../charts/swatch.js";
import { timeline } from "../charts/timeline.js";
import { clockOf } from "../clock.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { toComparison } from "../route.js";
import { chart } from "./chart.js";
import { nameColumn } from "./columns.js";
import { shownStep, stepLabel } from "./metrics.js";
import { card, empty, heading, status } from "./parts.js";
import { table } from "./table.js";

const LEADERS = 8; // they and the running trials get a colour each, and the rest are grey
const MOST_LANES = 12; // with more trials, those that didn't overlap share a lane
const MOST_AXES_BESIDE = 3; // with more, the chart of settings takes the page's width

export function trials(feed, route) {
  const { name, sweep: metric } = feed.run;
  const all = feed.run.trials.map((trial, rank) => ({
    ...trial,
    label: `trial ${trial.trial}`,
    name: `${name}/${trial.trial}`,
    colour: rank < LEADERS || trial.state === "running" ? colourOf(rank) : "grey",
  }));
  if (!all.length) return empty("No trial has started");
  const keys = [...new Set(all.flatMap(({ params }) => Object.keys(params)))];
  const leaders = toComparison(all.slice(0, LEADERS).map((trial) => trial.name));
  const invitation = all.length > LEADERS ? `Compare the best ${LEADERS}` : "Compare them";
  return [
    h(
      keys.length < MOST_AXES_BESIDE ? "div.grid" : "div.stack",
      scores(all, metric),
      settings(all, keys, metric),
    ),
    heading("Trials", h("a.button", { href: leaders }, invitation)),
    table(columns(all, keys, feed.plan), all, route),
    lifetimes(all, feed),
  ];
}

/** A trial that has not ended has its own `run`, and `scores` so far. */
function columns(all, keys, { metric, mode }) {
  const scoreOf = (trial) => (trial.run ? trial.scores.at(-1) : (trial.value ?? undefined));
  const printScore = format.distinctly(all.map(scoreOf));
  const setting = (key) => {
    const value = ({ params }) => params[key];
    const print = format.distinctly(all.map(value));
    const cell = (trial) =>
      (typeof value(trial) === "number" ? print : format.setting)(value(trial));
    return {
      title: format.breakable(key),
      look: "number setting",
      key: `setting:${key}`,
      value,
      cell,
    };
  };
  return [
    nameColumn("Trial"),
    {
      title: "State",
      key: "state",
      value: ({ state }) => state,
      cell: ({ state, run }) => [
        status({ state, stalled: run?.stalled }),
        run?.steps > 0 && h("small", stepOfAll(run)),
      ],
    },
    {
      title: metric,
      subtitle: "final eval", // the last, or with `restore_best` the best
      look: "number strong",
      key: "score",
      order: mode === "max" ? "desc" : "asc",
      value: scoreOf,
      cell: (trial) => [
        printScore(scoreOf(trial)),
        trial.run && trial.scores.length > 0 && [" ", h("small", "so far")],
      ],
    },
    ...keys.map(setting),
  ];
}

function scores(all, metric) {
  const lines = all.toReversed().map(({ label, colour, scores }) => ({
    name: label,
    colour,
    points: scores.map((y, i) => ({ x: i + 1, y })),
  }));
  const axis = { describe: (x) => `evaluation ${x}` };
  return chart({ title: `${metric}, at each evaluation`, lines, axis, hasLegend: false });
}

function settings(all, keys, metric) {
  const axes = [...keys.map((key) => key.replace(/^hparams\./, "")), metric];
  const items = all
    .filter(({ value }) => value !== null)
    .toReversed()
    .map(({ label, colour, params, value, state }) => {
      const values = [...keys.map((key) => params[key]), value];
      const rows = axes.map((axis, i) => ({ name: axis, value: format.setting(values[i]) }));
      return { values, colour, tip: { title: `${label}, ${state}`, rows } };
    });
  const title = "Settings, and what they scored";
  return items.length > 0 && card({ title }, parallel({ title, axes, items }));
}

function lifetimes(all, feed) {
  const clock = clockOf(feed);
  const events = feed.eventsOf("trial");
  const isPacked = all.length > MOST_LANES;
  const lanes = [];
  for (const { trial, label, colour, state } of all.toSorted((a, b) => a.trial - b.trial)) {
    const own = events.filter((each) => each.trial === trial);
    const ended = own.find((each) => each.state !== "running")?.time ?? feed.run.until;
    const [from, to] = [clock(own[0]?.time ?? ended), clock(ended)];
    let lane = isPacked && lanes.find(({ bars }) => bars.at(-1).to <= from);
    if (!lane) {
      const name = isPacked ? `slot ${lanes.length}` : label;
      lane = { name, bars: [], marks: [], isFirstOfKind: !lanes.length };
      lanes.push(lane);
    }
    const tip = { title: label, rows: [{ name: state, value: format.duration(to - from) }] };
    lane.bars.push({ from, to, look: `trial ${colour}`, tip });
    if (state === "failed") lane.marks.push({ at: to, look: "fault", tip });
  }
  return card(
    { title: "Timeline" },
    timeline({ title: "Timeline", lanes, lines: [], end: clock(feed.run.until) }),
  );
}

const stepOfAll = ({ step, steps, rl_pace }) =>
  `${stepLabel(step, rl_pace)} of ${format.count(shownStep(steps, rl_pace))}`;
