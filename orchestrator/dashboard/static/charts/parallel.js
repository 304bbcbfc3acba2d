// Parallel coordinates: an axis for each quantity, and a line across them for each item.
//
// spec: {title, axes: [NAME], items: [{values, colour, tip}]}. Later items lie on top.

import { svg } from "../dom.js";
import { forTicks, setting, shortened } from "../format.js";
import { Figure, nearest } from "./figure.js";
import { extent, linear, logarithmic } from "./scales.js";

const HEIGHT = 204;
const RANGE = [HEIGHT - 12, 46];
const MARGIN = { left: 76, right: 56 };
const LEAST_SPACING = 112; // pixels between axes; with less room, the chart scrolls
const CHARACTER = 6.6; // pixels
const MOST_CHOICES = 11; // labels on one axis
const LONGEST_CHOICE = 11; // characters
const WIDE = 10; // values that span this factor get a logarithmic axis

class Parallel extends Figure {
  #traces;

  draw(width) {
    const { axes, items } = this.spec;
    const gaps = Math.max(1, axes.length - 1);
    const between = Math.max(LEAST_SPACING, (width - MARGIN.left - MARGIN.right) / gaps);
    const room = Math.floor(Math.min(between, 2 * MARGIN.right) / CHARACTER);
    const columns = axes.map((name, i) => ({
      name,
      x: MARGIN.left + i * between,
      y: scaleFor(items.map(({ values }) => values[i])),
    }));
    this.#traces = items.map((item) => {
      const stops = columns.map(({ x, y }, i) => [x, y(item.values[i])]);
      const [x, y] = stops.at(-1);
      return { ...item, stops, x, y, d: through(stops) };
    });
    const axis = ({ name, x, y }) => [
      svg("path.spine", { d: `M${x} ${RANGE[0]}V${RANGE[1]}` }),
      inTwoLines(name, room).map((part, i) => svg("text.heading", { x, y: 14 + 15 * i }, part)),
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
    const shapes = [this.#traces.map(trace), columns.map(axis)];
    return { width: MARGIN.left + gaps * between + MARGIN.right, height: HEIGHT, shapes };
  }

  targets() {
    return [this.#traces];
  }

  pick(x, y) {
    return nearest(this.#traces, ({ stops }) => Math.abs(heightAt(stops, x) - y), 16);
  }

  describe({ tip, colour, d }) {
    return { tip, shapes: svg("path.line.lit", { class: colour, d }) };
  }
}

/** A long key is broken before its last part, and each line is cut to `room` characters. */
function inTwoLines(name, room) {
  if (name.length <= room) return ["", name];
  const cut = name.lastIndexOf(".") + 1 || name.lastIndexOf("_", room - 1) + 1 || room;
  return [name.slice(0, cut), name.slice(cut)].map((part) => shortened(part, room));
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
    ticks: choices.filter((_, i) => i % Math.ceil(choices.length / MOST_CHOICES) === 0),
    label: (choice) => shortened(choice, LONGEST_CHOICE),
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
