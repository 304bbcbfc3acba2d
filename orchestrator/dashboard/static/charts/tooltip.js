// The one box that follows the pointer.

import { h, render } from "../dom.js";
import { swatch } from "./swatch.js";

const GAP = 14; // pixels
const box = document.querySelector("#tooltip");

/** Each of the `rows` has a `name`, a `value`, and perhaps a `colour`. */
export function showTooltip({ clientX, clientY }, { title, rows = [], note }) {
  const row = ({ name, value, colour }) =>
    h("div.row", colour && swatch(colour), h("span", name), h("b", value));
  render(box, h("strong", title), rows.map(row), note && h("p", note));
  box.hidden = false;
  const beside = (at, size, room) =>
    at + GAP + size < room ? at + GAP : Math.max(0, at - GAP - size);
  const x = beside(clientX, box.offsetWidth, document.documentElement.clientWidth);
  box.style.translate = `${x}px ${beside(clientY, box.offsetHeight, innerHeight)}px`;
}

export function hideTooltip() {
  box.hidden = true;
}
