// A plot in its card, and the controls that all of a page's plots share.

import { plot } from "../charts/plot.js";
import { h } from "../dom.js";
import { NO_ZOOM } from "../route.js";
import { card, choice, legend, metricFilter } from "./parts.js";

/** The links that set the options of `Lines`. */
export function controls(route, inEnvSteps) {
  const toggle = (name, label) =>
    choice(route.with({ [name]: route.get(name) ? null : 1 }), Boolean(route.get(name)), label);
  // A zoom is in the units of its axis, so it doesn't carry over to the other.
  const axis = (byTime, label) =>
    choice(
      route.with({ ...NO_ZOOM, by_time: byTime ? 1 : null }),
      byTime === Boolean(route.get("by_time")),
      label,
    );
  return h(
    "div.controls",
    route.isZoomed
      ? h("a.button", { href: route.with(NO_ZOOM) }, "Zoom out")
      : h("span.hint", "Drag across a chart to zoom"),
    metricFilter(route),
    h("div.switch", toggle("smooth", "Smooth"), toggle("log_scale", "Log scale")),
    h("div.switch", axis(false, inEnvSteps ? "Env steps" : "Steps"), axis(true, "Training time")),
  );
}

/** A plot in its card, or nothing if no line has a point. A line's `value` goes in the key. */
export function chart({ title, lines, hasLegend = true, footnote, ...spec }) {
  const drawn = lines.filter(({ points }) => points.length);
  if (!drawn.length) return null;
  const points = drawn.flatMap((line) => line.points);
  const notes = [footnote, averagingNote(points), spec.log && logNote(points), nanNote(points)];
  return card(
    { title, aside: hasLegend && legend(drawn), "data-chart": title },
    plot({ title, lines: drawn, ...spec }),
    h("p.footnote", notes.filter(Boolean).join(" ")),
  );
}

function averagingNote(points) {
  if (points.some(({ note }) => note === "smoothed"))
    return "Smoothed; the band reaches the recorded values.";
  const isThinned = points.some(({ recorded, low, high }) => recorded && low < high);
  return isThinned && "The line is a mean of nearby points, and the band spans their extremes.";
}

function logNote(points) {
  if (!points.some(({ high }) => high > 0)) return "No value is above 0, so the axis is linear.";
  const hasNoLog = ({ low }) => low !== null && low <= 0;
  return points.some(hasNoLog) && "Values of 0 or less lie on the bottom edge.";
}

function nanNote(points) {
  const hasNan = (point) => (point.recorded ?? [point]).some(({ y }) => y === null);
  return points.some(hasNan) && "× marks a value that is NaN or infinite.";
}
