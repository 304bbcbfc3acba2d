// Lanes of bars and marks, against a run's own time.
//
// spec: {title, lanes, lines, end}
// lane: {name, bars, marks, isFirstOfKind?}     bar: {from, to, look, tip, caption?}
// mark: {at, look, tip, label?}
// `lines` are marks that cross all the lanes.

import { svg } from "../dom.js";
import { stopwatch } from "../format.js";
import { Figure, nearest } from "./figure.js";
import { elapsed } from "./scales.js";

const MARGIN = { top: 22, right: 14, bottom: 24, left: 96 };
const ROOMY = 16; // lanes; beyond that they shrink
const GAP = 6; // pixels, between kinds of lanes
const REACH = 7; // pixels, from a mark to a pointer that means it
const GLYPHS = {
  fault: "M-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0M-2.5-2.5l5 5m0-5l-5 5",
  stall: "M0-7L7 6H-7ZM0-2v3m0 2v.5",
  checkpoint: "M0-5L5 0L0 5L-5 0Z",
  best: "M0-7L7 0L0 7L-7 0Z",
  resumed: "M-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0M-1.8-2.5v5m3.6 0v-5",
  rollback: "M-6 0L5-6V6Z",
};

class Timeline extends Figure {
  #x;
  #rows;
  #pitch;
  #floor;

  draw(width) {
    const { lanes, lines, end } = this.spec;
    const right = width - MARGIN.right;
    const x = (this.#x = elapsed([0, end], [MARGIN.left, right], (right - MARGIN.left) / 80));
    this.#pitch = lanes.length > ROOMY ? 14 : 22;
    const ceiling = lines.length ? MARGIN.top : 0;
    let top = ceiling - GAP;
    this.#rows = lanes.map((lane) => {
      top += (lane.isFirstOfKind ? GAP : 0) + this.#pitch;
      return { ...lane, y: top - this.#pitch / 2 };
    });
    this.#floor = top + GAP;

    const shapes = [
      x.ticks.map((t) => [
        svg("path.rule", { d: `M${x(t)} ${ceiling}V${this.#floor}` }),
        svg("text.tick.x", { x: x(t), y: this.#floor + 16 }, stopwatch(t)),
      ]),
      this.#rows.map((row) => this.#lane(row)),
      lines.map((line, i) => this.#line(line, lines[i + 1])),
      this.#rows.map(({ marks, y }) => marks.map((mark) => this.#mark(mark, y))),
    ];
    return { height: this.#floor + MARGIN.bottom, shapes };
  }

  #lane({ name, bars, y }) {
    const height = this.#pitch > 14 ? 14 : 10;
    const bar = ({ from, to, look, caption }) => {
      const [x, width] = [this.#x(from), Math.max(2, this.#x(to) - this.#x(from))];
      const hasRoom = width > 6 * caption?.length + 14;
      return [
        svg("rect.bar", { class: look, x, width, y: y - height / 2, height, rx: 2 }),
        hasRoom && svg("text.caption", { class: look, x: x + 10, y }, caption),
      ];
    };
    return svg("g.lane", { "data-lane": name }, svg("text.name", { x: 0, y }, name), bars.map(bar));
  }

  #line({ at, look, label }, next) {
    const x = this.#x(at);
    const hasRoom = !next || this.#x(next.at) - x > 18;
    return svg(
      "g.crossing",
      { class: look },
      svg("path", { d: `M${x} ${MARGIN.top - 4}V${this.#floor}` }),
      hasRoom &&
        label && [
          svg("rect", { x: x - 9, y: 2, width: 18, height: 16, rx: 5 }),
          svg("text", { x, y: 10.5 }, label),
        ],
    );
  }

  #mark({ at, look }, y) {
    return svg("path.mark", {
      class: look,
      d: GLYPHS[look],
      transform: `translate(${this.#x(at)} ${y})`,
    });
  }

  describe(x, y) {
    const row = nearest(this.#rows, (each) => Math.abs(each.y - y), this.#pitch / 2 + 1);
    const away = ({ at }) => Math.abs(this.#x(at) - x);
    const found =
      nearest(row?.marks.toReversed() ?? [], away, REACH) ??
      nearest(this.spec.lines, away, row ? 3 : 1.5 * REACH) ??
      row?.bars.findLast(({ from, to }) => this.#x(from) - 1 <= x && x <= this.#x(to) + 1);
    return found && { tip: found.tip };
  }
}

export const timeline = Timeline.define("orch-timeline");
