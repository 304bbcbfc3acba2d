// Several runs on the same charts, with the settings in which they differ.

import { unlessRefused } from "../api.js";
import { colourOf } from "../charts/swatch.js";
import { h } from "../dom.js";
import { Feed } from "../feed.js";
import { JobFile } from "../jobfile.js";
import { comparisonColumns } from "../views/columns.js";
import { differences } from "../views/differences.js";
import { overlays } from "../views/overlays.js";
import { table } from "../views/table.js";

export class ComparePage {
  crumbs = [{ text: "Comparison" }];
  #entries;

  constructor(route) {
    this.#entries = route.runs.map((name, i) => {
      const feed = new Feed(name);
      return { name, feed, job: new JobFile(feed), colour: colourOf(i) };
    });
  }

  get isLive() {
    return this.#entries.some(({ feed }) => feed.isLive);
  }

  /** A run that can't be read says so in its row, and the others go on. */
  async poll(route, signal) {
    const one = async ({ feed, job }) => {
      await feed.poll(route, signal);
      // A run that is out of reach would hold up the rest.
      if (!["loading", "unreachable"].includes(feed.run.state)) await job.poll(signal);
    };
    await Promise.all(this.#entries.map((entry) => unlessRefused(one(entry))));
  }

  view(route) {
    const runs = this.#entries.map(summaryOf);
    const columns = comparisonColumns("Run", runs, route);
    return [
      h("div.title", h("h1", "Comparison")),
      table(columns, runs, route),
      overlays(this.#entries, route),
      differences(this.#entries.filter(({ job }) => job.settings)),
    ];
  }
}

function summaryOf({ name, colour, feed: { run, problem } }) {
  const unreachable = problem && {
    state: "unreachable",
    reason: problem,
    left: null,
    stalled: null,
  };
  return { state: "loading", ...run, ...unreachable, name, colour };
}
