// Lanes of bars and marks, against a run's own time.
//
// spec: {title, lanes, lines, end}
// lane: {name, bars, marks, isFirstOfKind?}     bar: {from, to, look, tip, caption?}
// mark: {at, look, tip, label?, count?}
// `lines` are marks that cross all the lanes.

import { svg } from "../dom.js";
import { count, stopwatch } from "../format.js";
import { Figure, nearest } from "./figure.js";
import { elapsed } from "./scales.js";

const MARGIN = { top: 22, right: 14, bottom: 24, left: 96 };
const ROOMY = 16; // lanes; beyond that they shrink
const GAP = 6; // pixels, between kinds of lanes
const REACH = 7; // pixels, from a mark to a pointer that means it
const SPACING = 11; // pixels; marks of one look that are closer than this are drawn as one
const GLYPHS = {
  fault: "M-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0M-2.5-2.5l5 5m0-5l-5 5",
  stall: "M0-7L7 6H-7ZM0-2v3m0 2v.5",
  audit: "M-6-6H6V6H-6ZM-2.5-2.5l5 5m0-5l-5 5",
  leaving: "M-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0M-3 0h6m-2.5-2.5L3 0L.5 2.5",
  rebalance: "M-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0M-3-1.7h6m-6 3.4h3",
  settings: "M-6-6H6V6H-6ZM-3-1.7h6m-6 3.4h6",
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
      return { ...lane, marks: sideBySide(merged(lane.marks, x), x), y: top - this.#pitch / 2 };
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

  #lane({ name, bars, marks, y }) {
    const height = this.#pitch > 14 ? 14 : 10;
    const bar = ({ from, to, look, caption }) => {
      const [x, width] = [this.#x(from), Math.max(2, this.#x(to) - this.#x(from))];
      const needed = 6 * caption?.length + 14;
      const isCovered = marks.some((mark) => x + 3 < mark.pixel && mark.pixel < x + needed + REACH);
      const hasRoom = width > needed && !isCovered;
      return [
        svg("rect.bar", { class: look, x, width, y: y - height / 2, height, rx: 2 }),
        hasRoom && svg("text.caption", { class: look, x: x + 10, y }, caption),
      ];
    };
    return svg("g.lane", { "data-lane": name }, svg("text.name", { x: 0, y }, name), bars.map(bar));
  }

  #line({ at, look, label }, next) {
    const x = this.#x(at);
    const width = Math.max(18, 8 + 6.5 * label.length);
    const hasRoom = !next || this.#x(next.at) - x > width;
    return svg(
      "g.crossing",
      { class: look },
      svg("path", { d: `M${x} ${MARGIN.top - 4}V${this.#floor}` }),
      hasRoom &&
        label && [
          svg("rect", { x: x - width / 2, y: 2, width, height: 16, rx: 5 }),
          svg("text", { x, y: 10.5 }, label),
        ],
    );
  }

  #mark({ pixel, look }, y) {
    return svg("path.mark", {
      class: look,
      d: GLYPHS[look],
      transform: `translate(${pixel} ${y})`,
    });
  }

  targets() {
    const row = (items, y) =>
      items
        .map(({ pixel, at, from, to, tip }) => ({
          x: pixel ?? this.#x(at ?? (from + to) / 2),
          y,
          tip,
        }))
        .sort((a, b) => a.x - b.x);
    const lanes = this.#rows.map(({ bars, marks, y }) => row([...bars, ...marks], y));
    return [...lanes, row(this.spec.lines, MARGIN.top / 2)];
  }

  pick(x, y) {
    const row = nearest(this.#rows, (each) => Math.abs(each.y - y), this.#pitch / 2 + 1);
    const away = ({ pixel, at }) => Math.abs((pixel ?? this.#x(at)) - x);
    return (
      nearest(row?.marks.toReversed() ?? [], away, REACH) ??
      nearest(this.spec.lines, away, row ? 3 : 1.5 * REACH) ??
      row?.bars.findLast(({ from, to }) => this.#x(from) - 1 <= x && x <= this.#x(to) + 1)
    );
  }

  /** Only the keyboard's targets have a position, since a pointer shows its own. */
  describe({ tip, x, y }) {
    return { tip, shapes: x !== undefined && svg("circle.ring", { cx: x, cy: y, r: 9 }) };
  }
}

/** Marks that would cover each other become one, whose tip counts them. */
function merged(marks, x) {
  const looks = [...new Set(marks.map(({ look }) => look))];
  return looks.flatMap((look) => {
    const groups = [];
    for (const mark of marks.filter((each) => each.look === look).sort((a, b) => a.at - b.at)) {
      const group = groups.at(-1);
      if (group && x(mark.at) - x(group[0].at) < SPACING) group.push(mark);
      else groups.push([mark]);
    }
    return groups.map(asOne);
  });
}

/** Give each mark its `pixel`. One that would hide another of the same size moves aside. */
function sideBySide(marks, x) {
  const placed = [];
  for (const mark of marks) {
    const pixel = x(mark.at);
    const hidden = placed.findLast(
      (other) =>
        ![mark.look, "checkpoint"].includes(other.look) && Math.abs(other.pixel - pixel) < SPACING,
    );
    const side = hidden && mark.at < hidden.at ? -1 : 1;
    placed.push({ ...mark, pixel: hidden ? hidden.pixel + side * 2 * REACH : pixel });
  }
  return placed;
}

function asOne(group) {
  if (group.length === 1) return group[0];
  const total = group.reduce((sum, mark) => sum + (mark.count ?? 1), 0);
  const titles = group.map(({ tip }) => tip.title);
  const listed = titles.length > 4 ? [titles[0], "…", titles.at(-1)] : titles;
  return { ...group[0], tip: { title: `${count(total)} close together`, note: listed.join("\n") } };
}

export const timeline = Timeline.define("orch-timeline");
