// What all charts share: they draw a `spec` as SVG, anew whenever it or their width changes.

import { render, svg } from "../dom.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

/** A subclass has `draw(width)`, which gives a height and shapes; and `describe(x, y)`, which may
 * give a `tip` for that point, and `shapes` to lay over the chart. */
export class Figure extends HTMLElement {
  #drawing = svg("g");
  #overlay = svg("g.overlay");
  #canvas = svg("svg", { role: "img" }, this.#drawing, this.#overlay);
  #observer = new ResizeObserver(() => requestAnimationFrame(() => this.show(this.spec)));
  #pointer = null;

  /** Register the class, and return a function from a spec to an element. */
  static define(tag) {
    customElements.define(tag, this);
    return (spec) => Object.assign(document.createElement(tag), { spec });
  }

  connectedCallback() {
    this.append(this.#canvas);
    this.#observer.observe(this);
    this.onpointermove = (event) => this.#point(event);
    this.onpointerleave = () => this.#point(null);
    this.show(this.spec);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
  }

  show(spec) {
    this.spec = spec;
    if (!this.clientWidth) return;
    const { height, shapes } = this.draw(this.clientWidth);
    this.#canvas.setAttribute("height", height);
    this.#canvas.setAttribute("aria-label", spec.title);
    render(this.#drawing, shapes);
    if (this.#pointer) this.#point(this.#pointer);
  }

  locate({ clientX, clientY }) {
    const { left, top } = this.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  #point(event) {
    this.#pointer = event;
    const { tip, shapes } = (event && this.describe(...this.locate(event))) ?? {};
    render(this.#overlay, shapes);
    if (tip) showTooltip(event, tip);
    else hideTooltip();
  }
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
