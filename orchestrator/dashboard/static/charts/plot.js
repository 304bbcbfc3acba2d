// Curves, or stacked areas. Dragging across one asks for a closer look at those steps.
//
// spec: {title, lines, axis, stacked?, log?, domain?, format?, faults?}
// line: {name, colour, points, dotted?}     point: {x, y, step, low?, high?}
// axis: {describe(x), isTime?, isFixed?, domain?}

import { svg } from "../dom.js";
import * as format from "../format.js";
import { Figure, nearest } from "./figure.js";
import { elapsed, extent, linear, logarithmic } from "./scales.js";

const HEIGHT = 190;
const MARGIN = { top: 12, right: 14, bottom: 24 };
const MOST_DOTS = 40; // on one line
const LEAST_DRAG = 6; // pixels

class Plot extends Figure {
  #x;
  #y;
  #lines;
  #left;
  #right;
  #dragFrom = null;

  connectedCallback() {
    super.connectedCallback();
    this.onpointerdown = (event) => {
      if (event.button || this.spec.axis.isFixed) return;
      [this.#dragFrom] = this.locate(event);
      this.setPointerCapture(event.pointerId);
    };
    this.onpointerup = (event) => this.#zoom(this.locate(event)[0]);
    this.onlostpointercapture = () => (this.#dragFrom = null);
  }

  draw(width) {
    const { lines, axis, stacked, log, domain, faults = [] } = this.spec;
    const floor = HEIGHT - MARGIN.bottom;
    this.#lines = stacked ? stack(lines) : lines;
    const points = this.#lines.flatMap((line) => line.points);
    const [low, high] = extent(points.flatMap((p) => [p.top ?? p.y, p.low, p.high]));
    const range = [floor, MARGIN.top];
    const y = (this.#y =
      log && low > 0
        ? logarithmic([low, high], range, 5)
        : linear([domain?.[0] ?? low, domain?.[1] ?? high], range, 5, { round: true }));
    const label = this.spec.format ?? format.forTicks(y.ticks);

    const left = (this.#left = 12 + 6.6 * Math.max(3, ...y.ticks.map((t) => label(t).length)));
    const right = (this.#right = width - MARGIN.right);
    const across = [
      extent([...points.map((p) => p.x), ...(axis.domain ?? [])]),
      [left, right],
      (right - left) / 80,
    ];
    const x = (this.#x = axis.isTime ? elapsed(...across) : linear(...across, { whole: true }));
    const xLabel = axis.isTime ? format.stopwatch : format.forTicks(x.ticks);

    const shapes = [
      y.ticks.map((t) => [
        svg("path.rule", { d: `M${left} ${y(t)}H${right}` }),
        svg("text.tick.y", { x: left - 8, y: y(t) }, label(t)),
      ]),
      x.ticks.map((t) => svg("text.tick.x", { x: x(t), y: HEIGHT - 5 }, xLabel(t))),
      this.#lines.map((line) =>
        svg("g", { class: line.colour }, stacked ? this.#area(line) : this.#curve(line)),
      ),
      faults.map((at) =>
        svg(
          "g.fault-line",
          svg("path", { d: `M${x(at)} 3V${floor}` }),
          svg("circle", { cx: x(at), cy: 3, r: 3 }),
        ),
      ),
    ];
    return { height: HEIGHT, shapes };
  }

  #curve({ points, dotted }) {
    const hasDots = points.length === 1 || (dotted && points.length <= MOST_DOTS);
    const isBanded = points.some((p) => p.low < p.high);
    return [
      isBanded && svg("path.band", { d: this.#between(points, "low", "high") }),
      svg("path.line", { d: `M${this.#trace(points, "y")}` }),
      hasDots &&
        points.map((p) => svg("circle.dot", { cx: this.#x(p.x), cy: this.#y(p.y), r: 2.5 })),
    ];
  }

  /** Each point stands for the stretch of steps that led to it. */
  #area({ points }) {
    const start = this.#x.invert(this.#left);
    const stairs = points.flatMap((p, i) => [{ ...p, x: points[i - 1]?.x ?? start }, p]);
    return svg("path.area", { d: this.#between(stairs, "base", "top") });
  }

  #trace(points, key) {
    return points.map((p) => `${this.#x(p.x)} ${this.#y(p[key])}`).join("L");
  }

  #between(points, lower, upper) {
    return `M${this.#trace(points, upper)}L${this.#trace(points.toReversed(), lower)}Z`;
  }

  describe(pixel) {
    const [x, y, { axis, stacked }] = [this.#x, this.#y, this.spec];
    const at = Math.max(this.#left, Math.min(this.#right, pixel));
    if (this.#dragFrom !== null && Math.abs(at - this.#dragFrom) >= LEAST_DRAG) {
      const d = `M${this.#dragFrom} ${MARGIN.top}H${at}V${HEIGHT - MARGIN.bottom}H${this.#dragFrom}Z`;
      return { shapes: svg("path.selection", { d }) };
    }
    const away = (point) => (stacked && x(point.x) < at ? Infinity : Math.abs(x(point.x) - at));
    const hits = this.#lines
      .map((line) => ({ ...line, point: nearest(line.points, away) }))
      .filter((hit) => hit.point);
    if (!hits.length) return null;
    const closest = nearest(hits, (hit) => away(hit.point)).point;
    const rows = hits.map(({ name, colour, point }) => ({
      name:
        Math.abs(x(point.x) - x(closest.x)) > 2 ? `${name}, at ${axis.describe(point.x)}` : name,
      colour,
      value: (this.spec.format ?? format.number)(point.y),
    }));
    const dot = ({ colour, point }) =>
      svg("circle.dot.lit", { class: colour, cx: x(point.x), cy: y(point.top ?? point.y), r: 4 });
    return {
      tip: { title: axis.describe(closest.x), rows },
      shapes: [
        svg("path.cursor", { d: `M${x(closest.x)} ${MARGIN.top}V${HEIGHT - MARGIN.bottom}` }),
        hits.map(dot),
      ],
    };
  }

  #zoom(pixel) {
    if (this.#dragFrom === null || Math.abs(pixel - this.#dragFrom) < LEAST_DRAG) return;
    const [from, to] = extent([this.#dragFrom, pixel].map(this.#x.invert));
    const inside = this.#lines
      .flatMap((line) => line.points)
      .filter((p) => from <= p.x && p.x <= to);
    if (inside.length < 2) return;
    const detail = extent(inside.map((p) => p.step)).join("-");
    this.dispatchEvent(new CustomEvent("zoom", { detail, bubbles: true }));
  }
}

function stack(lines) {
  const heights = new Map();
  const raised = (point) => {
    const base = heights.get(point.x) ?? 0;
    heights.set(point.x, base + point.y);
    return { x: point.x, y: point.y, step: point.step, base, top: base + point.y };
  };
  return lines.map((line) => ({ ...line, points: line.points.map(raised) }));
}

export const plot = Plot.define("orch-plot");
