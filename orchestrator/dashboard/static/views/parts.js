// The pieces that every page is made of.

import { swatch } from "../charts/swatch.js";
import { h } from "../dom.js";
import { headlineOf } from "../failures.js";
import { duration } from "../format.js";

export const badge = (state) => h("span.badge", { "data-state": state }, state);

/** A run's badge, with a warning if it has stalled. */
export const status = ({ state, stalled }) => [
  badge(state),
  stalled && h("small.alarm", `no progress for ${duration(stalled)}`),
];

/** Why a run is as it is, in one line. */
export const reasonFor = (text) =>
  text && h("div.reason", { title: headlineOf(text) }, headlineOf(text));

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
    entries.map(({ name, colour, value, detail }) =>
      h("span", swatch(colour), name, value && h("b", value), detail && h("small", detail)),
    ),
  );

export const heading = (title, ...aside) => h("div.section-head", h("h2", title), aside);

/** A text box for the address's setting of that name. */
export const filterBox = (route, name, label) =>
  h("input", {
    type: "search",
    name,
    value: route.get(name),
    placeholder: label,
    "aria-label": label,
  });

export const metricFilter = (route) => filterBox(route, "metrics", "Filter metrics");

export const THROUGHPUT_FOOTNOTE =
  "Each point is a mean since the one before, with evaluations, recoveries and restarts.";

export const trainingFootnote = () =>
  h("p.footnote", "Each training point is the mean over the steps since the last logged one.");

/** A link that stands for one of several choices. */
export const choice = (href, isChosen, ...label) =>
  h("a", { href, "aria-current": isChosen && "true" }, label);
