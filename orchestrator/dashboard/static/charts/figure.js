// What all charts share: they draw a `spec` as SVG, anew whenever it or their width changes. And
// a mouse, a finger or the keyboard can read them.

import { render, svg } from "../dom.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

let owner = null; // the figure whose tooltip is showing

/** Hide the tooltip, and what its figure has highlighted. */
export function releaseFigure() {
  owner?.release();
}

// A finger has no hover, so what it tapped stays until it touches something else.
addEventListener("pointerdown", ({ target }) => owner?.contains(target) || releaseFigure());
addEventListener("scroll", () => owner?.followScroll(), { capture: true });

/** A subclass has these methods. A target is anything that can be read, with its `x` and `y`.
 *
 * - `draw(width)` gives a `height` and `shapes`, and a larger `width` if it needs one.
 * - `targets()` gives rows of targets, among which the arrow keys move.
 * - `pick(x, y)` gives the target that a pointer there means, if any.
 * - `describe(target)` gives a `tip`, `shapes` to lay over the chart, or both.
 */
export class Figure extends HTMLElement {
  #drawing = svg("g");
  #overlay = svg("g.overlay");
  #canvas = svg("svg", { role: "img" }, this.#drawing, this.#overlay);
  #observer = new ResizeObserver(() => requestAnimationFrame(() => this.show(this.spec)));
  #pointer = null;
  #cursor = null; // the keyboard's {row, index} among the targets

  /** Register the class, and return a function from a spec to an element. */
  static define(tag) {
    customElements.define(tag, this);
    return (spec) => Object.assign(document.createElement(tag), { spec, tabIndex: 0 });
  }

  connectedCallback() {
    this.append(this.#canvas);
    this.#observer.observe(this);
    this.onpointermove = (event) => this.point(event);
    this.onpointerdown = (event) => this.point(event);
    this.onpointerleave = ({ pointerType }) => pointerType === "touch" || this.release();
    this.onpointercancel = () => this.release();
    this.onblur = () => this.#cursor && this.release();
    this.onkeydown = (event) => this.#press(event);
    this.show(this.spec);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
    this.release();
  }

  show(spec) {
    this.spec = spec;
    if (!this.clientWidth) return;
    const { width = this.clientWidth, height, shapes } = this.draw(this.clientWidth);
    this.#canvas.setAttribute("width", Math.floor(width));
    this.#canvas.setAttribute("height", height);
    this.#canvas.setAttribute("aria-label", `${spec.title}. The arrow keys read its values.`);
    render(this.#drawing, shapes);
    if (owner === this) this.#read();
  }

  locate({ clientX, clientY }) {
    const { left, top } = this.#canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  point(event) {
    this.#pointer = event;
    this.#cursor = null;
    this.#read();
  }

  release() {
    this.#pointer = null;
    this.#cursor = null;
    render(this.#overlay);
    if (owner !== this) return;
    owner = null;
    hideTooltip();
  }

  followScroll() {
    if (this.#pointer?.pointerType === "touch") this.release();
    else this.#read();
  }

  /** What Enter does to the keyboard's target. */
  activate() {}

  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Escape") return this.release();
    if (event.key === "Enter") return this.#cursor && this.activate(this.#cursorTarget());
    const cursor = moved(this.#cursor, event.key, this.#rows());
    if (!cursor) return;
    event.preventDefault();
    this.#cursor = cursor;
    this.#pointer = null;
    this.#read();
  }

  #rows() {
    return this.targets().filter((row) => row.length);
  }

  #cursorTarget() {
    return this.#rows()[this.#cursor.row]?.[this.#cursor.index];
  }

  #read() {
    if (owner !== this) releaseFigure();
    owner = this;
    const target = this.#cursor ? this.#cursorTarget() : this.pick(...this.locate(this.#pointer));
    const { tip, shapes } = target ? this.describe(target) : {};
    render(this.#overlay, shapes);
    if (!tip) return hideTooltip();
    const { left, top } = this.#canvas.getBoundingClientRect();
    showTooltip(this.#pointer ?? { clientX: left + target.x, clientY: top + target.y }, tip);
  }
}

/** The keyboard's cursor after a key, or null if that key doesn't move it. */
function moved(cursor, key, rows) {
  if (!rows.length) return null;
  const row = Math.min(cursor?.row ?? 0, rows.length - 1);
  const last = rows[row].length - 1;
  const index = Math.min(cursor?.index ?? last, last);
  const stride = cursor ? 1 : 0; // the first press only shows the last target
  const leap = Math.ceil(last / 10);

  const across = { ArrowUp: -stride, ArrowDown: stride }[key];
  if (across !== undefined) {
    const next = (row + across + rows.length) % rows.length;
    if (next === row) return { row, index };
    const target = nearest(rows[next], ({ x }) => Math.abs(x - rows[row][index].x));
    return { row: next, index: rows[next].indexOf(target) };
  }
  const along = {
    ArrowLeft: -stride,
    ArrowRight: stride,
    PageUp: -leap,
    PageDown: leap,
    Home: -last,
    End: last,
  }[key];
  return along === undefined ? null : { row, index: Math.max(0, Math.min(last, index + along)) };
}

/** The item with the least `distance`, if that is within `reach`. */
export function nearest(items, distance, reach = Infinity) {
  let best;
  for (const item of items) {
    const away = distance(item);
    if (away < reach) [best, reach] = [item, away];
  }
  return best;
}
