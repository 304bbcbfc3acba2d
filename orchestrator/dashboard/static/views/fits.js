// A script's fits together: in a table, and on the same charts. Each is a run of its own.

import { unlessRefused } from "../api.js";
import { colourOf } from "../charts/swatch.js";
import { h } from "../dom.js";
import { Feed } from "../feed.js";
import { comparisonColumns } from "./columns.js";
import { overlays } from "./overlays.js";
import { empty } from "./parts.js";
import { table } from "./table.js";

const MOST_DRAWN = 12; // a script may fit hundreds of models

export class Fits {
  #feeds = new Map(); // by the fit's name

  async poll({ fits }, route, signal) {
    const drawn = fits.slice(-MOST_DRAWN);
    this.#feeds = new Map(drawn.map(({ name }) => [name, this.#feeds.get(name) ?? new Feed(name)]));
    const isCurrent = (feed, fit) =>
      !feed.isLive &&
      feed.run.state === fit.state &&
      feed.run.ran === fit.ran &&
      feed.hasZoomOf(route);
    const poll = (fit) => {
      const feed = this.#feeds.get(fit.name);
      return isCurrent(feed, fit) || unlessRefused(feed.poll(route, signal));
    };
    await Promise.all(drawn.map(poll));
  }

  view({ fits }, route) {
    if (!fits.length) return empty("No fit has started");
    const rows = fits.map((fit, i) => ({
      ...fit,
      label: `fit ${fit.name.split("-").at(-1)}`,
      colour: this.#feeds.has(fit.name) && colourOf(i),
    }));
    const columns = comparisonColumns("Fit", rows, route);
    const entries = rows
      .filter(({ colour }) => colour)
      .map(({ name, label, colour }) => ({ name: label, colour, feed: this.#feeds.get(name) }));
    return [
      table(columns, rows, route),
      overlays(entries, route),
      fits.length > MOST_DRAWN && h("p.footnote", `The charts show the last ${MOST_DRAWN} fits.`),
    ];
  }
}
