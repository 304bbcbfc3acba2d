// The pieces that every page is made of.

import { h } from "../dom.js";
import { lastLine } from "../format.js";

const COLOURS = 8;

export const colourOf = (index) => `c${index % COLOURS}`;

export const swatch = (look) => h("i.swatch", { class: look });

export const badge = (state) => h("span.badge", { "data-state": state }, state);

/** Why a run is as it is, in one line. */
export const reasonFor = (text) =>
  text && h("div.reason", { title: lastLine(text) }, lastLine(text));

export const progress = ({ state, step, steps }) =>
  h("progress", { "data-state": state, max: steps, value: step });

export const notice = (tone, title, ...body) =>
  h("section.notice", { class: tone }, h("h2", title), body);

export const empty = (title, ...hint) => h("div.empty", h("h2", title), h("p", hint));

export const card = ({ title, aside, ...attributes }, ...body) =>
  h("section.card", attributes, h("div.card-head", h("h3", title), aside), body);

export const legend = (entries) =>
  h(
    "div.legend",
    entries.map(({ name, colour, value }) =>
      h("span", swatch(colour), name, value && h("b", value)),
    ),
  );

export const heading = (title, ...aside) => h("div.section-head", h("h2", title), aside);

/** A column has a `title` and a `cell(row)`, and perhaps the `look` of a class. */
export function table(columns, rows) {
  const shown = columns.filter(Boolean);
  const head = h(
    "tr",
    shown.map(({ title, look }) => h("th", { class: look }, title)),
  );
  const line = (row) =>
    h(
      "tr",
      shown.map(({ cell, look }) => h("td", { class: look }, cell(row))),
    );
  return h("div.table", h("table", h("thead", head), h("tbody", rows.map(line))));
}

/** A link that stands for one of several choices. */
export const choice = (href, isChosen, ...label) =>
  h("a", { href, "aria-current": isChosen && "true" }, label);
