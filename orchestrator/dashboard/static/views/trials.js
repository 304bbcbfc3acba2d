// A sweep's trials, the best first.

import { parallel } from "../charts/parallel.js";
import { timeline } from "../charts/timeline.js";
import { clockOf } from "../clock.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { toComparison, toRun } from "../route.js";
import { chart } from "./lines.js";
import { badge, card, colourOf, empty, heading, reasonFor, swatch, table } from "./parts.js";

const LEADERS = 8; // they get a colour each, and the rest are grey

export function trials(feed) {
  const { name, sweep: metric } = feed.run;
  const all = feed.run.trials.map((trial, rank) => ({
    ...trial,
    name: `trial ${trial.trial}`,
    run: `${name}/${trial.trial}`,
    colour: rank < LEADERS ? colourOf(rank) : "grey",
  }));
  if (!all.length) return empty("No trial has started");
  const keys = [...new Set(all.flatMap(({ params }) => Object.keys(params)))];
  const leaders = toComparison(all.slice(0, LEADERS).map(({ run }) => run));
  return [
    h("div.grid", scores(all, metric), settings(all, keys, metric)),
    heading(
      "Trials",
      h(
        "a.button",
        { href: leaders },
        all.length > LEADERS ? `Compare the best ${LEADERS}` : "Compare them",
      ),
    ),
    ranking(all, keys, metric),
    lifetimes(all, feed),
  ];
}

function ranking(all, keys, metric) {
  const columns = [
    {
      title: "Trial",
      cell: (t) => [
        h("a.name", { href: toRun(t.run) }, swatch(t.colour), t.name),
        reasonFor(t.reason),
      ],
    },
    { title: "State", cell: (t) => badge(t.state) },
    { title: metric, look: "number strong", cell: (t) => format.number(t.value) },
    ...keys.map((key) => ({
      title: key,
      look: "number",
      cell: (t) => format.setting(t.params[key]),
    })),
  ];
  return table(columns, all);
}

function scores(all, metric) {
  const lines = all
    .toReversed()
    .map(({ name, colour, scores }) => ({
      name,
      colour,
      points: scores.map((y, i) => ({ x: i + 1, y })).filter(({ y }) => y !== null),
    }));
  const axis = { isFixed: true, describe: (x) => `evaluation ${x}` };
  return chart({ title: `${metric}, at each evaluation`, lines, axis, hasLegend: false });
}

function settings(all, keys, metric) {
  const axes = [...keys.map((key) => key.replace(/^hparams\./, "")), metric];
  const items = all
    .filter(({ value }) => value !== null)
    .toReversed()
    .map(({ name, colour, params, value }) => {
      const values = [...keys.map((key) => params[key]), value];
      const rows = axes.map((axis, i) => ({ name: axis, value: format.setting(values[i]) }));
      return { values, colour, tip: { title: name, rows } };
    });
  const title = "Settings, and what they scored";
  return items.length > 0 && card({ title }, parallel({ title, axes, items }));
}

function lifetimes(all, feed) {
  const clock = clockOf(feed);
  const lanes = all
    .toSorted((a, b) => a.trial - b.trial)
    .map(({ trial, name, colour, state }, i) => {
      const own = feed.events.filter((each) => each.event === "trial" && each.trial === trial);
      const ended = own.find((each) => each.state !== "running")?.time ?? feed.run.until;
      const [from, to] = [clock(own[0]?.time ?? ended), clock(ended)];
      const tip = { title: name, rows: [{ name: state, value: format.duration(to - from) }] };
      const marks = state === "failed" ? [{ at: to, look: "fault", tip }] : [];
      return { name, bars: [{ from, to, look: colour, tip }], marks, isFirstOfKind: !i };
    });
  return card(
    { title: "Timeline" },
    timeline({ title: "Timeline", lanes, lines: [], end: clock(feed.run.until) }),
  );
}
