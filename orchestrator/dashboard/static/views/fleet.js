// What became of a run's workers, in words: faults, audits, notices and moves of shards.

import { swatch } from "../charts/swatch.js";
import { h } from "../dom.js";
import { incidents } from "./incidents.js";
import { heading } from "./parts.js";
import { table } from "./table.js";

const MOST = 10;

export function fleet(feed) {
  const all = incidents(feed).filter(({ look }) => look !== "settings");
  if (!all.length) return null;
  const columns = [
    { title: "What", cell: ({ look, title }) => h("span.name", swatch(look), title) },
    { title: "Details", look: "prose", cell: ({ note }) => note },
  ];
  return [
    heading("What happened to the workers"),
    h("div.stacking", { "data-list": "fleet" }, table(columns, all.slice(-MOST).reverse())),
    all.length > MOST &&
      h("p.footnote", `These are the last ${MOST} of ${all.length}. The Events tab has more.`),
  ];
}
