// Parallel coordinates: an axis for each quantity, and a line across them for each item.
//
// spec: {title, axes: [NAME], items: [{values, colour, tip}]}. Later items lie on top.

import { svg } from "../dom.js";
import { forTicks, setting } from "../format.js";
import { Figure, nearest } from "./figure.js";
import { extent, linear, logarithmic } from "./scales.js";

const HEIGHT = 190;
const RANGE = [HEIGHT - 12, 32];
const MARGIN = { left: 64, right: 24 };
const WIDE = 10; // values that span this factor get a logarithmic axis

class Parallel extends Figure {
  #traces;

  draw(width) {
    const { axes, items } = this.spec;
    const between = (width - MARGIN.left - MARGIN.right) / Math.max(1, axes.length - 1);
    const columns = axes.map((name, i) => ({
      name,
      x: MARGIN.left + i * between,
      y: scaleFor(items.map(({ values }) => values[i])),
    }));
    this.#traces = items.map((item) => {
      const stops = columns.map(({ x, y }, i) => [x, y(item.values[i])]);
      return { ...item, stops, d: through(stops) };
    });
    const axis = ({ name, x, y }) => [
      svg("path.spine", { d: `M${x} ${RANGE[0]}V${RANGE[1]}` }),
      svg("text.heading", { x, y: 14 }, name),
      y.ticks.map((t) =>
        svg("text.tick.y.haloed", { x: x - 7, y: y(t) }, (y.label ?? forTicks(y.ticks))(t)),
      ),
    ];
    const trace = ({ d, colour, stops }) =>
      svg(
        "g",
        { class: colour },
        svg("path.line", { d }),
        stops.map(([cx, cy]) => svg("circle.dot", { cx, cy, r: 2.5 })),
      );
    return { height: HEIGHT, shapes: [this.#traces.map(trace), columns.map(axis)] };
  }

  describe(x, y) {
    const found = nearest(this.#traces, ({ stops }) => Math.abs(heightAt(stops, x) - y), 16);
    return (
      found && { tip: found.tip, shapes: svg("path.line.lit", { class: found.colour, d: found.d }) }
    );
  }
}

function scaleFor(values) {
  if (values.every(Number.isFinite)) {
    const [low, high] = extent(values);
    if (low > 0 && high > WIDE * low) return logarithmic([low, high], RANGE, 5);
    return linear([low, high], RANGE, 4, { round: true, whole: values.every(Number.isInteger) });
  }
  const choices = [...new Set(values.map(setting))].sort((a, b) =>
    a.localeCompare(b, "en", { numeric: true }),
  );
  const place = linear([-0.5, choices.length - 0.5], RANGE, 1);
  return Object.assign((value) => place(choices.indexOf(setting(value))), {
    ticks: choices,
    label: setting,
  });
}

function through([first, ...rest]) {
  const bends = rest.map(([x, y], i) => {
    const [fromX, fromY] = rest[i - 1] ?? first;
    return `C${(fromX + x) / 2} ${fromY} ${(fromX + x) / 2} ${y} ${x} ${y}`;
  });
  return `M${first.join(" ")}${bends.join("")}`;
}

/** Close to the height of the curve that `through` draws. */
function heightAt(stops, x) {
  const next = stops.findIndex(([at]) => at >= x);
  if (next <= 0) return stops.at(next)[1];
  const [[x0, y0], [x1, y1]] = stops.slice(next - 1);
  const t = (x - x0) / (x1 - x0);
  return y0 + (y1 - y0) * t * t * (3 - 2 * t);
}

export const parallel = Parallel.define("orch-parallel");
