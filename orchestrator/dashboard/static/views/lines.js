// From a feed's series to the lines of a plot, as the address asks for them.

import { plot } from "../charts/plot.js";
import { extent } from "../charts/scales.js";
import { clockOf } from "../clock.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { envStepsAt } from "./metrics.js";
import { card, choice, legend } from "./parts.js";

const SMOOTHING = 1 / 40; // of a line's points, to either side
const WINDOWS = { fewest: 20, most: 150 }; // for a rate, each of a second if it can be

/** The links that set `Lines`' options. */
export function controls(route, inEnvSteps) {
  const toggle = (name, label) =>
    choice(route.with({ [name]: route.get(name) ? null : 1 }), Boolean(route.get(name)), label);
  const [steps, byTime] = [route.get("steps"), Boolean(route.get("by_time"))];
  return h(
    "div.controls",
    steps
      ? h("a.button", { href: route.with({ steps: null }) }, "Zoom out")
      : h("span.hint", "Drag across a chart to zoom"),
    h("div.switch", toggle("smooth", "Smooth"), toggle("log_scale", "Log scale")),
    h(
      "div.switch",
      choice(route.with({ by_time: null }), !byTime, inEnvSteps ? "Env steps" : "Steps"),
      choice(route.with({ by_time: 1 }), byTime, "Time"),
    ),
  );
}

export class Lines {
  #feed;
  #route;
  #place;

  /** With `inEnvSteps`, an RL run's steps are those of its environments. */
  constructor(feed, route, inEnvSteps) {
    [this.#feed, this.#route] = [feed, route];
    const { pace } = feed.plan;
    if (route.get("by_time")) {
      const clock = clockOf(feed);
      this.#place = (_, time) => clock(time);
      this.axis = { isTime: true, describe: format.stopwatch };
    } else if (inEnvSteps && pace) {
      this.#place = (step) => envStepsAt(step, pace);
      this.axis = { describe: (x) => `env step ${format.count(x)}` };
    } else {
      this.#place = (step) => step;
      this.axis = { describe: (x) => `step ${format.count(x)}` };
    }
    const { step, time } = feed.series.step;
    if (step.length) {
      const isFromZero = !route.get("steps") && !this.axis.isTime;
      const first = isFromZero ? 0 : this.#place(step[0], time[0]);
      this.axis.domain = [first, this.#place(step.at(-1), time.at(-1))];
    }
  }

  /** The points of one value of one kind of event. */
  of(kind, name) {
    const { step, time, values } = this.#feed.series[kind];
    if (!Object.hasOwn(values, name)) return [];
    const { mean, low, high } = values[name];
    const points = step
      .map((at, i) => ({
        step: at,
        x: this.#place(at, time[i]),
        y: mean[i],
        low: low[i],
        high: high[i],
      }))
      .filter(({ y, low, high }) => y !== null && low !== null && high !== null);
    return kind === "step" ? this.#smoothed(points) : points;
  }

  /** Units a second, by the clock: so evaluations and recoveries count against it. */
  rate(unitsPerStep) {
    const { step, time } = this.#feed.series.step;
    const seconds = time.map(clockOf(this.#feed));
    const span = seconds.at(-1) - seconds[0];
    const window = Math.max(span / WINDOWS.most, Math.min(1, span / WINDOWS.fewest));
    const points = [];
    for (let from = 0, to = 1; to < step.length; to++) {
      if (seconds[to] - seconds[from] <= window) continue;
      const y = (unitsPerStep * (step[to] - step[from])) / (seconds[to] - seconds[from]);
      points.push({ step: step[to], x: this.#place(step[to], time[to]), y });
      from = to;
    }
    return points;
  }

  /** Where the run stood at each fault. */
  get faults() {
    const { step, time } = this.#feed.series.step;
    return this.#feed.events
      .filter((each) => each.event === "fault" && time[0] <= each.time && each.time <= time.at(-1))
      .map((fault) => this.#place(step[time.findLastIndex((t) => t <= fault.time)], fault.time));
  }

  /** A running mean, over a band of what it hides. */
  #smoothed(points) {
    if (!this.#route.get("smooth")) return points;
    const reach = Math.ceil(points.length * SMOOTHING);
    return points.map((point, i) => {
      const side = Math.min(reach, i); // a steep start is no noise
      const near = points.slice(i - side, i + side + 1);
      const [low, high] = extent(near.flatMap((p) => [p.low, p.high]));
      return { ...point, y: near.reduce((sum, { y }) => sum + y, 0) / near.length, low, high };
    });
  }
}

/** A plot in its card, or nothing if no line has a point. */
export function chart({ title, lines, hasLegend = true, ...spec }) {
  const drawn = lines.filter(({ points }) => points.length);
  if (!drawn.length) return null;
  const latest = (line) => (spec.format ?? format.number)(line.points.at(-1).y);
  const aside = hasLegend && legend(drawn.map((line) => ({ value: latest(line), ...line })));
  return card({ title, aside, "data-chart": title }, plot({ title, lines: drawn, ...spec }));
}
