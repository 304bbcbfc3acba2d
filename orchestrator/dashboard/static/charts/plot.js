// Curves, or stacked areas. Dragging across one asks for a closer look at that range.
//
// spec: {title, lines, axis, stacked?, log?, domain?, format?, marks?}
// line: {name, colour, points, dotted?}
// point: {x, y, step, low?, high?, note?, recorded?}. `y` is null if it is not finite. If it is an
//   average, `note` says which, and `recorded` may list real points that it stands for.
// axis: {describe(x), zoom?, isTime?, domain?, limits?}. `zoom` names the address's setting.
// mark: {x, look, title, note?}

import { svg } from "../dom.js";
import * as format from "../format.js";
import { Figure } from "./figure.js";
import { Readout } from "./readout.js";
import { elapsed, extent, linear, logarithmic } from "./scales.js";

const HEIGHT = 190;
const TOP = 12;
const FLOOR = HEIGHT - 24;
const RIGHT_MARGIN = 14;
const CHARACTER = 6.6; // pixels, in a tick's label
const MOST_DOTS = 40; // on one line
const LEAST_DRAG = 6; // pixels
const CROSS_SPACING = 9; // pixels, between the marks of values that are not finite

class Plot extends Figure {
  #x;
  #y;
  #lines;
  #marks;
  #left;
  #right;
  #readout = null; // made on first use, since most plots are never pointed at
  #dragFrom = null;

  connectedCallback() {
    super.connectedCallback();
    this.onpointerdown = (event) => {
      this.point(event);
      if (event.button || !this.spec.axis.zoom) return;
      [this.#dragFrom] = this.locate(event);
      this.setPointerCapture(event.pointerId);
    };
    this.onpointerup = (event) => {
      const [to] = this.locate(event);
      if (this.#isDragTo(to)) this.#zoom(this.#dragFrom, to);
    };
    this.onlostpointercapture = () => (this.#dragFrom = null);
  }

  draw(width) {
    const { lines, axis, stacked, marks = [] } = this.spec;
    const [from, to] = axis.limits ?? [-Infinity, Infinity];
    this.#lines = stacked ? stack(lines) : lines;
    this.#marks = marks.filter(({ x }) => from <= x && x <= to);
    this.#readout = null;
    const points = this.#lines.flatMap((line) => line.points);

    const y = this.#verticalScale(points);
    const yLabel = this.spec.format ?? format.forTicks(y.ticks);
    const left = 12 + CHARACTER * Math.max(3, ...y.ticks.map((t) => yLabel(t).length));
    const right = width - RIGHT_MARGIN;
    const x = this.#horizontalScale(points, left, right);
    const xLabel = axis.isTime ? format.stopwatch : format.forTicks(x.ticks);
    const fits = (t) => x(t) + (CHARACTER * xLabel(t).length) / 2 < width + RIGHT_MARGIN;
    this.#x = x;
    this.#y = y;
    this.#left = left;
    this.#right = right;

    const shapes = [
      y.ticks.map((t) => [
        svg("path.rule", { d: `M${left} ${y(t)}H${right}` }),
        svg("text.tick.y", { x: left - 8, y: y(t) }, yLabel(t)),
      ]),
      x.ticks.filter(fits).map((t) => svg("text.tick.x", { x: x(t), y: HEIGHT - 5 }, xLabel(t))),
      this.#lines.map((line) =>
        svg("g", { class: line.colour }, stacked ? this.#area(line) : this.#curve(line)),
      ),
      this.#marks.map((mark) =>
        svg(
          "g.event-line",
          { class: mark.look },
          svg("path", { d: `M${x(mark.x)} 3V${FLOOR}` }),
          svg("circle", { cx: x(mark.x), cy: 3, r: 3 }),
        ),
      ),
    ];
    return { height: HEIGHT, shapes };
  }

  /** A value that is not finite goes on the top edge. One that has no logarithm, on the bottom. */
  #verticalScale(points) {
    const { log, domain } = this.spec;
    const values = points.flatMap((p) => [p.top ?? p.y, p.low, p.high]);
    const positive = values.filter((value) => value > 0);
    const isLog = log && positive.length > 0;
    const [low, high] = extent(isLog ? positive : values);
    const scale = isLog
      ? logarithmic([low, high], [FLOOR, TOP], 5)
      : linear([domain?.[0] ?? low, domain?.[1] ?? high], [FLOOR, TOP], 5, { round: true });
    const place = (value) => {
      if (value === null) return TOP;
      return isLog && value <= 0 ? FLOOR : scale(value);
    };
    return Object.assign(place, { ticks: scale.ticks });
  }

  #horizontalScale(points, left, right) {
    const { axis } = this.spec;
    const positions = [...points, ...this.#marks].map(({ x }) => x);
    const domain = extent([...positions, ...(axis.domain ?? [])]);
    const spacing = Math.max(80, 1.6 * CHARACTER * format.count(domain[1]).length);
    const across = [domain, [left, right], (right - left) / spacing];
    return axis.isTime ? elapsed(...across) : linear(...across, { whole: true });
  }

  #curve({ points, dotted }) {
    const stretches = finiteStretches(points);
    const hasDots = (stretch) => stretch.length === 1 || (dotted && points.length <= MOST_DOTS);
    const isBanded = points.some((p) => p.low < p.high);
    const dot = (p) => svg("circle.dot", { cx: this.#x(p.x), cy: this.#y(p.y), r: 2.5 });
    const path = (outline) => ({ d: stretches.map(outline).join("") });
    return [
      isBanded &&
        svg(
          "path.band",
          path((stretch) => this.#between(stretch, "low", "high")),
        ),
      svg(
        "path.line",
        path((stretch) => `M${this.#trace(stretch, "y")}`),
      ),
      stretches.filter(hasDots).flat().map(dot),
      this.#crosses(points),
    ];
  }

  #crosses(points) {
    const crosses = [];
    let previous = -Infinity;
    for (const { x, y } of points.flatMap((point) => point.recorded ?? [point])) {
      if (y !== null || this.#x(x) - previous < CROSS_SPACING) continue;
      previous = this.#x(x);
      crosses.push(svg("path.not-finite", { d: `M${previous - 3} ${TOP - 3}l6 6m0-6l-6 6` }));
    }
    return crosses;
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

  get #reader() {
    return (this.#readout ??= new Readout(this.spec, this.#lines, this.#marks, this.#x, this.#y));
  }

  targets() {
    return this.#reader.targets;
  }

  pick(x, y) {
    const at = this.#inside(x);
    return this.#isDragTo(at) ? { dragTo: at } : this.#reader.pick(at, y);
  }

  describe(target) {
    if ("dragTo" in target) {
      const d = `M${this.#dragFrom} ${TOP}H${target.dragTo}V${FLOOR}H${this.#dragFrom}Z`;
      return { shapes: svg("path.selection", { d }) };
    }
    const { tip, dots } = this.#reader.describe(target);
    const shapes = [
      svg("path.cursor", { d: `M${target.x} ${TOP}V${FLOOR}` }),
      dots.map(({ line, x, y }) =>
        svg("circle.dot.lit", { class: line.colour, cx: x, cy: y, r: 4 }),
      ),
    ];
    return { tip, shapes };
  }

  activate(target) {
    const reach = (this.#right - this.#left) / 20;
    if (target && this.spec.axis.zoom) this.#zoom(target.x - reach, target.x + reach);
  }

  #inside(pixel) {
    return Math.max(this.#left, Math.min(this.#right, pixel));
  }

  #isDragTo(pixel) {
    return this.#dragFrom !== null && Math.abs(pixel - this.#dragFrom) >= LEAST_DRAG;
  }

  #zoom(...pixels) {
    const { axis } = this.spec;
    const [from, to] = extent(pixels.map((pixel) => this.#x.invert(this.#inside(pixel))));
    const points = this.#lines.flatMap((line) => line.points);
    if (points.filter(({ x }) => from <= x && x <= to).length < 2) return;
    const range = [from, to].map((end) => Math.max(0, end).toFixed(axis.isTime ? 2 : 0));
    const detail = { [axis.zoom]: range.join("-") };
    this.dispatchEvent(new CustomEvent("zoom", { detail, bubbles: true }));
  }
}

/** A line breaks where it has no finite value. */
function finiteStretches(points) {
  const stretches = [[]];
  for (const point of points) {
    if (point.y === null) stretches.push([]);
    else stretches.at(-1).push(point);
  }
  return stretches.filter((stretch) => stretch.length);
}

function stack(lines) {
  const heights = new Map();
  const raised = ({ x, y, step, note }) => {
    const base = heights.get(x) ?? 0;
    heights.set(x, base + y);
    return { x, y, step, note, base, top: base + y };
  };
  return lines.map((line) => ({ ...line, points: line.points.map(raised) }));
}

export const plot = Plot.define("orch-plot");
