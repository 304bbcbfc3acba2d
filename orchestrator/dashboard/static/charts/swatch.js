// Telling lines apart: their colours and dashes, and the samples of those in a key.

import { h, svg } from "../dom.js";

const COLOURS = 8;
const DASHES = 6;

/** The classes for a line. Once the colours are used up, they come again with another dash. */
export function colourOf(index) {
  const dash = Math.floor(index / COLOURS) % DASHES;
  return dash ? `c${index % COLOURS} dash${dash}` : `c${index % COLOURS}`;
}

/** A sample of a colour. That of a dashed line is a piece of the line. */
export const swatch = (look) =>
  look.includes(" dash")
    ? svg("svg.sample", { class: look, width: 26, height: 9 }, svg("path.line", { d: "M0 4.5H26" }))
    : h("i.swatch", { class: look });
