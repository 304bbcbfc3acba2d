// From a feed's series to the lines of a plot, as the address asks for them.

import { extent } from "../charts/scales.js";
import { clockOf } from "../clock.js";
import * as format from "../format.js";
import { incidents } from "./incidents.js";
import { envStepsAt } from "./metrics.js";

const SMOOTHING = 1 / 40; // of a line's points, to either side
const WINDOWS = { fewest: 20, most: 150 }; // for a rate, each of a second if it can be

export class Lines {
  #feed;
  #route;
  #place; // from a step and its training time to a position on the axis

  /** With `inEnvSteps`, an RL run's steps are those of its environments. */
  constructor(feed, route, inEnvSteps) {
    this.#feed = feed;
    this.#route = route;
    const { pace } = feed.plan;
    if (route.get("by_time")) {
      this.#place = (_, seconds) => seconds;
      this.axis = { zoom: "seconds", isTime: true, describe: format.stopwatch };
    } else if (inEnvSteps && pace) {
      this.#place = (step) => envStepsAt(step, pace);
      this.axis = { zoom: "env_steps", describe: (x) => `env step ${format.count(x)}` };
    } else {
      this.#place = (step) => step;
      this.axis = { zoom: "steps", describe: (x) => `step ${format.count(x)}` };
    }
    const { step, seconds } = feed.series.step;
    const ends = step.length
      ? [0, step.length - 1].map((i) => this.#place(step[i], seconds[i]))
      : [0, 0];
    if (route.isZoomed) this.axis.limits = route.range(this.axis.zoom) ?? ends;
    this.axis.domain = this.axis.limits ?? [0, ends[1]];
  }

  /** The points of one value of one kind of event. */
  of(kind, name) {
    const series = this.#feed.series[kind];
    if (!Object.hasOwn(series.values, name)) return [];
    const points = series.step.flatMap((_, i) => this.#point(series, series.values[name], i) ?? []);
    return kind === "step" && this.#route.get("smooth") ? smoothed(points) : points;
  }

  /** Units a second, by the clock: so evaluations and recoveries count against it. */
  rate(unitsPerStep) {
    const { step, time, seconds } = this.#feed.series.step;
    const clock = time.map(clockOf(this.#feed));
    const span = clock.at(-1) - clock[0];
    const window = Math.max(span / WINDOWS.most, Math.min(1, span / WINDOWS.fewest));
    const points = [];
    for (let from = 0, to = 1; to < step.length; to++) {
      const elapsed = clock[to] - clock[from];
      if (elapsed <= window) continue;
      points.push({
        step: step[to],
        x: this.#place(step[to], seconds[to]),
        y: (unitsPerStep * (step[to] - step[from])) / elapsed,
        note: `mean over ${elapsed < 60 ? format.brief(elapsed) : format.duration(elapsed)}`,
      });
      from = to;
    }
    return points;
  }

  /** The run's incidents that have one of these looks, placed on the axis. */
  marks(looks) {
    return incidents(this.#feed)
      .filter(({ look }) => looks.includes(look))
      .map((incident) => ({ ...incident, x: this.#place(incident.step, incident.event.ran) }));
  }

  /** One bucket of a series, or null if none of its events has this value. */
  #point({ step, seconds, size }, values, i) {
    const y = values.mean[i];
    if (y === null && values.nan_step[i] === null) return null;
    const x = this.#place(step[i], seconds[i]);
    const point = { step: step[i], x, y, low: values.low[i], high: values.high[i] };
    if (size[i] === 1) return point;

    const real = (part, value, note) => {
      const at = values[`${part}_step`][i];
      if (at === null) return [];
      return { step: at, x: this.#place(at, values[`${part}_seconds`][i]), y: value, note };
    };
    const recorded = [
      point.low < point.high ? real("low", point.low, `lowest of ${size[i]}`) : [],
      real("high", point.high, `highest of ${size[i]}`),
      real("nan", null),
    ].flat();
    recorded.sort((a, b) => a.step - b.step);
    return { ...point, note: `mean of ${size[i]} points`, recorded };
  }
}

/** A running mean, over a band of what it hides. */
function smoothed(points) {
  const reach = Math.ceil(points.length * SMOOTHING);
  return points.map((point, i) => {
    if (point.y === null) return point;
    const side = Math.min(reach, i); // a steep start is no noise
    const near = points.slice(i - side, i + side + 1).filter(({ y }) => y !== null);
    const y = near.reduce((sum, each) => sum + each.y, 0) / near.length;
    const [low, high] = extent([y, point.low, point.high]);
    return { ...point, y, low, high, note: "smoothed", recorded: point.recorded ?? [point] };
  });
}
