// Reading values off a plot: which point is meant, and what the tooltip says of it.
//
// A plot may draw a mean, but what is read from it is a recorded point with its own step and
// value. Whatever else the tooltip gives is labelled with how it was averaged, or where it is.

import * as format from "../format.js";
import { nearest } from "./figure.js";

const REACH = 6; // pixels
const MOST_ROWS = 12;

export class Readout {
  #spec;
  #x;
  #marks;
  #readings; // a list for each line

  /** `x` and `y` are the plot's scales, and `lines` are as it drew them. */
  constructor(spec, lines, marks, x, y) {
    this.#spec = spec;
    this.#x = x;
    this.#marks = marks.map((mark) => ({ mark, x: x(mark.x), y: 0 }));
    this.#readings = lines.map((line) =>
      line.points.flatMap((point) =>
        (point.recorded ?? [point]).map((datum) => ({
          line,
          point,
          datum,
          x: x(datum.x),
          y: y(datum.top ?? datum.y),
          lineY: y(point.top ?? point.y),
        })),
      ),
    );
  }

  get targets() {
    return [...this.#readings, this.#marks];
  }

  pick(x, y) {
    const across = (target) => Math.abs(target.x - x);
    const readings = this.#readings.flat();
    const near = readings.filter((reading) => across(reading) <= REACH);
    const mark = nearest(this.#marks, across, REACH);
    if (mark && (y < REACH || !near.length)) return mark;
    if (this.#spec.stacked) {
      // An area's point stands for the stretch that led to it.
      const ahead = readings.filter((reading) => reading.x >= x);
      return nearest(ahead.length ? ahead : readings, across);
    }
    // A spike is drawn as a stroke from the line to its tip, and all of that stroke means it.
    const distance = (reading) => {
      const [top, bottom] = [reading.y, reading.lineY].sort((a, b) => a - b);
      const offStroke = Math.max(0, top - y, y - bottom);
      return Math.hypot(across(reading), offStroke) + Math.abs(reading.y - y) / 1000;
    };
    if (near.length) return nearest(near, distance);
    return nearest(readings, (reading) => across(reading) + Math.abs(reading.y - y) / 1000);
  }

  /** Return the `tip`, and the `dots` to light up. */
  describe(target) {
    if (target.mark) return { tip: this.#tipOfMark(target), dots: [] };
    const { axis } = this.#spec;
    const { datum } = target;
    const others = this.#readings
      .filter((readings) => readings.length && readings[0].line !== target.line)
      .map((readings) => nearest(readings, ({ point }) => Math.abs(point.x - target.point.x)))
      .map((reading) => ({ ...reading, x: this.#x(reading.point.x), y: reading.lineY }));
    const closest = others
      .toSorted((a, b) => Math.abs(a.y - target.y) - Math.abs(b.y - target.y))
      .slice(0, MOST_ROWS);
    const shown = others.filter((reading) => closest.includes(reading));

    const rows = [this.#row(target.line, datum, datum.note)];
    if (target.point.recorded && target.point.y !== null) {
      rows.push(this.#row(target.line, target.point, target.point.note));
    }
    for (const { line, point, x } of shown) {
      const isElsewhere = point.note ? Math.abs(x - target.x) > 2 : point.x !== datum.x;
      rows.push(this.#row(line, point, point.note, isElsewhere && `at ${axis.describe(point.x)}`));
    }
    const notes = this.#marks
      .filter((each) => Math.abs(each.x - target.x) <= REACH)
      .map(({ mark }) => mark.title);
    if (others.length > shown.length) notes.push(`and ${others.length - shown.length} more lines`);
    const step = axis.isTime ? `, step ${format.count(datum.step)}` : "";
    const tip = { title: axis.describe(datum.x) + step, rows, note: notes.join("\n") };
    return { tip, dots: [target, ...shown] };
  }

  /** A mark may cover others, as when several runs changed their settings at one step. */
  #tipOfMark({ mark, x }) {
    const covered = this.#marks.filter((each) => each.mark !== mark && Math.abs(each.x - x) < 1);
    const shown = covered.slice(0, MOST_ROWS);
    const notes = [mark.note, ...shown.flatMap((each) => [each.mark.title, each.mark.note])];
    if (covered.length > shown.length) notes.push(`and ${covered.length - shown.length} more`);
    return { title: mark.title, note: notes.filter(Boolean).join("\n") };
  }

  #row({ name, colour }, { y }, ...qualifiers) {
    const value = y === null ? format.NOT_FINITE : (this.#spec.format ?? format.number)(y);
    return { name: [name, ...qualifiers].filter(Boolean).join(", "), colour, value };
  }
}
